SOURCE = """
    import functools, logging, threading
    from types import SimpleNamespace

    def file():
        return open(__file__)

    class Trap:
        def __repr__(self): raise SystemExit("repr ran")
        def __hash__(self): return 1
        @property
        def __dict__(self): raise SystemExit("property ran")
        @property
        def __class__(self): raise SystemExit("property ran")

    class Slotted:
        __slots__ = ("log",)

    class Registry:
        files = {}

    CONFIG, LONG, SHORT, ERRORS, SLOTTED, KEYED = SimpleNamespace(runs=[]), [], [], [], Slotted(), {}
    cached = functools.cache(lambda name: file())
    bounded = functools.lru_cache(4)(lambda name: SimpleNamespace(log=file()))

    def remembering():
        seen = []
        return lambda item: seen.append(item)
    remember = remembering()

    def test_attribute(): CONFIG.runs.append({"log": file()})
    def test_class(): Registry.files[1, "a"] = file()
    def test_slot(): SLOTTED.log = file()
    def test_cache(): cached("a")
    def test_bounded_cache(): bounded("a")
    def test_closure(): remember(file())
    def test_user_code_is_not_run(): KEYED[Trap()] = file()
    def test_library(): logging.root.addHandler(logging.FileHandler("log"))

    def test_shortest():
        SHORT.append(file())
        LONG.append([[SHORT[0]]])

    def test_traceback():
        log = file()
        try:
            raise KeyError
        except KeyError as error:
            ERRORS.append(error)

    def test_thread():
        def work():
            log = file()
            started.set()
            threading.Event().wait()
        started = threading.Event()
        threading.Thread(target=work, name="writer", daemon=True).start()
        started.wait()
"""


def test_kept_by(suite):
    findings = suite.write(SOURCE).guarded().findings
    holders = {f["owner"]["name"].split("::test_")[1]: f["holder"] for f in findings if f["kind"] == "fd"}
    assert any(finding["fix"].startswith("Call test_it.cached.cache_clear()") for finding in findings)
    assert holders.pop("library").startswith("logging.root.handlers[")
    assert holders == {
        "attribute": "test_it.CONFIG.runs[0]['log']",
        "class": "test_it.Registry.files[(1, 'a')]",
        "slot": "test_it.SLOTTED.log",
        "cache": "test_it.cached(...)",
        "bounded_cache": "test_it.bounded(...).log",
        "closure": "test_it.remember.<closure>.seen[0]",
        "user_code_is_not_run": "test_it.KEYED[...]",
        "shortest": "test_it.SHORT[0]",
        "traceback": "test_it.ERRORS[0].__traceback__.tb_frame.f_locals['log']",
        "thread": "thread 'writer', in work(): log",
    }


def test_message_is_enough_to_fix_the_leak(suite):
    suite.write("""
        import functools, threading
        KEPT, SPARE, BY_NAME = [], [], {}
        ALIAS = KEPT

        def open_shard():
            return open(__file__)

        def test_helper():
            open_shard().close()
            KEPT.append(open_shard())

        def test_one_file_in_two_places():
            BY_NAME["log"] = file = open(__file__)
            SPARE.append([file])

        def test_one_line_fills_two_lists():
            for files in KEPT, SPARE, SPARE:
                files.append(open(__file__))

        class Reader:
            def __init__(self):
                self.file, self.cycle = open(__file__), self
            header = functools.lru_cache(lambda self: 1)
            length = functools.cache(lambda self: 2)

        def test_two_caches():
            (reader := Reader()).header(), reader.length()

        class Fetcher(threading.Thread):
            run = threading.Event().wait

        def test_thread():
            Fetcher(daemon=True).start()
    """)
    result = suite.guarded()
    found = {finding["owner"]["name"].partition("::")[2]: finding for finding in result.findings}

    def holders(test):
        return {found[test]["holder"], *found[test]["details"].get("and by", "").split()}

    assert "called from test_it.py:10 in test_helper\n" in result.failure_of("test_helper")
    assert 'allow="fd:*/test_it.py"' in result.failure_of("test_helper").replace("\\\\", "/")
    assert holders("test_helper") == {"test_it.KEPT[0]"}
    assert holders("test_one_file_in_two_places") == {"test_it.BY_NAME['log']", "test_it.SPARE[0][0]"}
    assert holders("test_one_line_fills_two_lists") == {"test_it.KEPT[1]", "test_it.SPARE[2]"}
    assert {path.partition("(")[0] for path in holders("test_two_caches")} == {
        "test_it.Reader.header",
        "test_it.Reader.length",
    }
    assert found["test_two_caches"]["fix"].count("cache_clear()") == 2
    assert "Fetcher 'Thread-" in found["test_thread"]["summary"]
