"""Following an exception to those that led to it."""


def chain_of(error: BaseException) -> list[BaseException]:
    chain = [error]
    for link in chain:
        members = getattr(link, "exceptions", ()) if type(link).__name__.endswith("ExceptionGroup") else ()
        for cause in link.__cause__, link.__context__, *members:
            if cause is not None and not any(cause is seen for seen in chain):
                chain.append(cause)
    return chain
