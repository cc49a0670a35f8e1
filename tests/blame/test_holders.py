from pytest_torchguard.blame.heap import reached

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


def test_search_gives_up_at_its_bound(suite):
    suite.write("""
        from pytest_torchguard.blame import holders
        holders._MOST_STEPS = 0
        KEPT = []
        def test_leaks(): KEPT.append(open(__file__))
    """)
    (finding,) = suite.guarded().findings
    assert (finding["severity"], finding["holder"]) == ("fail", None)


def test_newest_item_of_a_long_list_is_found_at_once():
    kept = [[number] for number in range(10_000)]
    assert reached([kept], {id(kept[-1]), id(kept[0])}, limit=2) == {id(kept[-1])}
