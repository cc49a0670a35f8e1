"""A cache is accepted for whoever fills it. What leaks for each caller is accepted only for the old callers."""

import pytest

HELPERS = """
    import collections, enum, functools, logging, os, pathlib, threading
    from concurrent.futures import ThreadPoolExecutor
    from types import SimpleNamespace

    def file():
        return open(__file__)

    def thread():
        started = threading.Thread(target=threading.Event().wait, daemon=True)
        started.start()
        return started

    KEPT, BY_NAME, LOOKED_UP, TRIED, GOTTEN, BY_PID, MAYBE = [], {}, {}, {}, {}, {}, []
    LAZY = NUMBER = LATEST = MADE_EXECUTOR = None
    STARTED, OPTIONS = False, SimpleNamespace(quiet=False, logs=[])
    DEFAULTS = collections.defaultdict(lambda: file())
    Split = enum.Enum("Split", "TRAIN TEST")

    @functools.cache
    def once(): return file()

    @functools.cache
    def once_unheld(): thread()

    @functools.cache
    def keyed(name): return file()

    @functools.lru_cache(8)
    def bounded(name, mode="r"): return SimpleNamespace(log=file())

    def memoize(function):
        results = {}
        def wrapper(*args):
            if args not in results:
                results[args] = function(*args)
            return results[args]
        return wrapper

    @memoize
    def memoized(name): return file()

    def lazy():
        global LAZY
        if LAZY is None:
            LAZY = file()

    def lazy_number():
        global NUMBER
        NUMBER = NUMBER or os.open(__file__, os.O_RDONLY)

    def flagged():
        global STARTED
        if STARTED:
            return
        STARTED = True
        thread()

    def looked_up(name):
        if name not in LOOKED_UP:
            LOOKED_UP[name] = file()

    def tried(name):
        try:
            return TRIED[name]
        except KeyError:
            TRIED[name] = file()

    def gotten(name):
        found = GOTTEN.get(name)
        if found is None:
            GOTTEN[name] = file()

    def by_pid():
        if os.getpid() not in BY_PID:
            BY_PID[os.getpid()] = file()

    def logger(name):
        log = logging.getLogger(name)
        if not log.handlers:
            log.addHandler(logging.FileHandler(os.devnull))

    def lazy_executor():
        global MADE_EXECUTOR
        if MADE_EXECUTOR is None:
            MADE_EXECUTOR = ThreadPoolExecutor(1)
        MADE_EXECUTOR.submit(int).result()

    class Store:
        _shared = _log = None

        @classmethod
        def shared(cls):
            if not cls._shared:
                cls._shared = file()

        @functools.cached_property
        def index(self): return file()

        def log(self):
            if self._log is None:
                self._log = file()
            return self

        @functools.lru_cache
        def header(self): return 1

        @functools.lru_cache
        def body(self): return file()

    STORE = Store()

    class Server:
        def __init__(self): self.threads = [thread(), thread()]

    def lazy_server():
        global SERVER
        SERVER = SERVER or Server()

    SERVER, NUMBERED, STARTS = None, {}, 0

    def register_numbered(): NUMBERED[len(NUMBERED)] = file()

    def counted():
        global STARTS
        STARTS += 1
        thread()

    def add_handler(): logging.getLogger("grows").addHandler(logging.FileHandler(os.devnull))

    def register(): KEPT.append(file())
    def register_as(name): BY_NAME[name] = file()

    def register_if_wanted():
        if MAYBE is not None and not OPTIONS.quiet:
            MAYBE.append(file())

    def replace_latest():
        global LATEST
        LATEST = thread()
"""
CACHES = [
    "once()",
    "once_unheld()",
    "keyed('a'), keyed('b')",
    "keyed(Split.TRAIN), keyed(pathlib.Path(__file__)), keyed(int)",
    "bounded('a', mode='w')",
    "memoized('a')",
    "KEPT.append(keyed('held twice'))",
    "lazy()",
    "lazy_number()",
    "flagged()",
    "looked_up(1024)",
    "tried('a')",
    "gotten('a')",
    "DEFAULTS['a']",
    "logger('a')",
    "Store.shared()",
    "STORE.index",
    "STORE.log()",
    "lazy_executor()",
    "lazy_server()",
    "looked_up(2)",
]
#: What an old test does, and what a new one does.
LEAKS = [
    *[(call, call) for call in ("register()", "register_if_wanted()", "register_numbered()", "counted()")],
    *[(call, call) for call in ("replace_latest()", "add_handler()") * 2],
    ("BY_NAME['own'] = file()", "BY_NAME['own'] = file()"),
    *[("logging.root.addHandler(logging.FileHandler(os.devnull))",) * 2],
    ("register_as('a')", "register_as('b')"),
    ("KEPT.append(Store().log())", "KEPT.append(Store().log())"),
    ("Store().log().header()", "KEPT.append(file())"),
    ("Store().body()", "Store().body()"),
    ("keyed(tmp_path)", "keyed(tmp_path)"),
    ("by_pid()", "by_pid()"),
    *[(f"{cache}('old')", f"{cache}('new')") for cache in ("keyed", "bounded", "memoized", "looked_up", "logger")],
]


def module(**calls):
    tests = (f"def test_{name}_{n}(tmp_path): {call}" for name in calls for n, call in enumerate(calls[name]))
    return "\n".join(["from helpers import *", *tests])


@pytest.fixture
def project(suite):
    # The executors' threads end at exit, but each would get its grace time.
    return suite.ini("torchguard_baseline = known.txt\ntorchguard_grace = 0").write(HELPERS, "helpers.py")


def test_cache_is_accepted_for_whoever_fills_it_and_nothing_else_is(project):
    old, new = zip(*LEAKS, strict=True)
    project.write(module(cache=CACHES, old=old)).guarded("--torchguard-update-baseline")
    recorded = (project.path / "known.txt").read_text()
    assert "* | fd | helpers.py | keyed | 1 file | kept by keyed('test_it.py')\n" in recorded
    assert "test_cache" not in recorded
    assert "pid" not in recorded.replace("helpers.py | by_pid", "")

    result = project.write(module(other=CACHES, new=new, old=old)).guarded()
    assert result.junit("failure") == sorted(f"test_new_{n}" for n in range(len(new)))
    assert result.report["switched_off"] == {}


def test_cache_that_loses_its_decorator_leaks_anew(project):
    source = "import functools, helpers\n@functools.cache\ndef start(): return helpers.thread()\ndef test_it(): start()"
    project.write(source).guarded("--torchguard-update-baseline")
    result = project.write(source.replace("@functools.cache", "")).guarded()
    assert result.junit("failure") == ["test_it"]
    assert result.report["stale"] == ["* | thread | test_it.py | start | 1 thread | kept by start()"]


@pytest.mark.torch
@pytest.mark.linux
def test_cached_model_counts_as_one_however_many_tensors_it_has(project):
    source = """
        import functools, torch
        @functools.cache
        def model(): return torch.nn.Sequential(*[torch.nn.Linear(2, 2) for _ in range(LAYERS)]).share_memory()
        def test_it(): model()
    """
    project.write(source.replace("LAYERS", "2")).guarded("--torchguard-update-baseline")
    entries = (project.path / "known.txt").read_text().splitlines()[2:]
    assert entries == ["* | shm | test_it.py | model | 1 shared_tensor | kept by model()"]
    assert project.write(source.replace("LAYERS", "150")).guarded().status == 0


@pytest.mark.torch
@pytest.mark.linux
@pytest.mark.parametrize(
    ("first_lines", "failures"),
    [
        ("if dist.is_initialized(): return", []),
        ("if dist.is_initialized(): dist.destroy_process_group()", ["test_new"]),
    ],
    ids=["made once", "made for each caller"],
)
def test_default_group_is_a_cache_if_its_helper_asks_first(project, first_lines, failures):
    source = f"""
        import pytest, torch.distributed as dist
        @pytest.fixture
        def group():
            {first_lines}
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        def test_new(group): pass
        def test_old(group): pass
    """
    project.write(source).guarded("--torchguard-update-baseline", "-kold")
    assert project.guarded().junit("failure") == failures
