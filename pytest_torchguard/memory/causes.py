"""What a process has found out about its memory, as plain data. `notes.py` adds up those of all processes."""

from typing import Literal, NamedTuple

from pytest_torchguard.model import Owner

#: "held" is by a Python object, and "likely" by one that does not tell its size. "free" is what `malloc` keeps for
#: reuse. "unknown" is outside `malloc`, where we can't tell whether it is in use.
Sort = Literal["held", "likely", "mapped", "cycle", "native", "free", "unknown"]


class Cause(NamedTuple):
    """What one test function, or one fixture, has added to one cause."""

    sort: Sort
    #: Equal for the same cause, also in another process.
    key: str
    function: str
    #: In bytes.
    shares: dict[Owner, int]
    #: What a `memory:NAME` rule matches.
    names: tuple[str, ...]
    #: The path to the memory, or to a part of it.
    holder: str = ""
    #: The function on that path whose `lru_cache` keeps it.
    cache: str | None = None
    #: Whether its process was killed before the last search.
    is_unconfirmed: bool = False

    @property
    def size(self) -> int:
        return sum(self.shares.values())
