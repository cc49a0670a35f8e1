"""What a culprit is said to have changed. Each case runs in an interpreter of its own, because it pollutes."""

import json
import sys

import pytest

from pytest_torchguard.order.changes import COMMON, EVERYWHERE, IF_USED, IN_THE_PROJECT, Change, Observations
from pytest_torchguard.order.snapshot import Limits, Snapshots
from pytest_torchguard.order.values import in_words, named

COMPARE = """
import json as _json, os as _os
from pytest_torchguard.order.observer import Observer
from pytest_torchguard.system.faults import Faults
from pytest_torchguard.system.imports import Imports
from pytest_torchguard.system.patching import Patches
from pytest_torchguard.system.source_files import SourceFiles
from pytest_torchguard.order.changes import Rank

def main(dumps=_json.dumps):
    import project
    observer = Observer(SourceFiles(_os.getcwd()), (), ())
    Imports(Patches(Faults()), Faults()).install(observer.import_begins)
    project.pollute()
    changes = reversed(list(observer.changes(project.pollute.__code__.co_consts)))
    print(dumps({change.path: change.text for change in changes if change.ranks[0] is not Rank.HIDDEN}))

main()
"""


@pytest.fixture
def changes_of(suite):
    def run(source):
        result = suite.write(source, "project.py").command(sys.executable, "-Werror", "-c", COMPARE)
        return json.loads(result.output)

    return run


def test_what_a_project_keeps(changes_of):
    assert changes_of("""
        import contextvars, dataclasses, enum, functools, itertools, pathlib, random, threading

        Mode = enum.Enum("Mode", "FAST SLOW")

        @dataclasses.dataclass(frozen=True, slots=True)
        class Options:
            width: int = 8

        class Registry:
            names = set()
            instance = None

        @functools.cache
        def load(name): ...

        def collect(item, seen=[]): seen.append(item)

        def counter():
            count = 0
            def step():
                nonlocal count
                count += 1
            return step

        DEFAULTS, STEP, OPTIONS, MODE = {"model": [{"lr": 0.1}], 3: True}, counter(), Options(), Mode.FAST
        LOCAL, DEVICE = threading.local(), contextvars.ContextVar("device")
        IDS, RNG = itertools.count(), random.Random()
        FOLDER, SAME, ONLY_READ, GONE = pathlib.Path("a"), {"a": [1]}, pathlib.Path("b"), 1

        def pollute():
            global OPTIONS, MODE, FOLDER, SAME, GONE, NEW
            DEFAULTS["model"][0]["lr"], DEFAULTS[3] = 0.5, False
            Registry.names.add("x")
            Registry.instance = Registry()
            load(1), collect(1), STEP(), next(IDS), RNG.random(), DEVICE.set(1), str(ONLY_READ), hash(ONLY_READ)
            OPTIONS, MODE, FOLDER, SAME, NEW, LOCAL.depth = Options(3), Mode.SLOW, FOLDER / "b", {"a": [1]}, b"", 2
            del GONE
    """) == {
        "project.DEFAULTS['model'][0]['lr']": "0.1 -> 0.5",
        "project.DEFAULTS[3]": "True -> False",
        "project.Registry.names": "a set of 0 items -> a set of 1 item",
        "project.Registry.instance": "None -> a Registry",
        "project.load": "a cache of 0 results -> a cache of 1 result",
        "project.collect.__defaults__[0]": "a list of 0 items -> a list of 1 item",
        "project.STEP.<closure>.count": "0 -> 1",
        "project.IDS": "a counter, changed",
        "project.RNG": "a random generator, changed",
        "project.DEVICE.get()": "None -> 1",
        "project.OPTIONS.width": "8 -> 3",
        "project.MODE": "Mode.FAST -> Mode.SLOW",
        "project.FOLDER": f"a {'Windows' if sys.platform == 'win32' else 'Posix'}Path, now another",
        "project.LOCAL.depth": "missing -> 2",
        "project.NEW": "missing -> a bytes of length 0",
        "project.GONE": "1 -> missing",
    }


def test_what_the_process_keeps(suite, changes_of):
    suite.write("LIMIT = 1", "late.py")
    assert changes_of("""
        import fractions, logging, os, sys, textwrap, types
        from unittest import mock

        sys.path[:] = sys.path[:2] + [os.path.dirname(os.__file__)]

        def pollute():
            import late, colorsys
            late.LIMIT = 2
            colorsys.rgb_to_hls = lambda *args: None
            textwrap.TextWrapper.wrap = None
            mock.patch.object(fractions.Fraction, "limit_denominator").start()
            sys.modules["stub"], sys.modules["textwrap"] = types.ModuleType("stub"), None
            sys.path[:] = sys.path[:1]
            os.environ["MODE"] = "test"
            logging.getLogger("new").propagate = False
            logging.root.addHandler(logging.NullHandler())
            logging.disable(20)
    """) == {
        "late.LIMIT": "1 -> 2",
        "colorsys.rgb_to_hls": "a function, now another",
        "textwrap.TextWrapper.wrap": "a function -> None",
        "fractions.Fraction.limit_denominator": "replaced by a patch that was never stopped",
        "sys.modules['stub']": "missing -> a module",
        "sys.modules['textwrap']": "a module -> None",
        "sys.path": "a list of 3 items -> a list of 1 item",
        "os.environ['MODE']": "missing -> a str of length 4",
        "logging.getLogger('new').propagate": "True -> False",
        "logging.root.handlers": "a list of 0 items -> a list of 1 item",
        "logging.root.manager.disable": "0 -> 20",
    }


@pytest.mark.torch
def test_tensors_and_arrays(changes_of):
    assert changes_of("""
        import numpy, torch

        class Loud(torch.Tensor):
            @classmethod
            def __torch_function__(cls, *args, **kwargs): raise SystemExit("the walk has run the user's code")

        MODEL, ARRAY, RNG = torch.nn.Linear(2, 1), numpy.zeros(3), numpy.random.default_rng()
        OTHERS = [torch.ones(1).as_subclass(Loud), torch.eye(2).to_sparse(), torch.ones(1, device="meta")]
        OTHERS += [MODEL.weight * 2, torch.Generator(), numpy.random.RandomState(), torch.zeros(1 << 21)]

        def pollute():
            MODEL.eval().weight.data.zero_()
            MODEL.bias.grad = torch.ones(1)
            ARRAY[1] = RNG.random()
            OTHERS[-1].add_(1)
    """) == {
        "project.MODEL.training": "True -> False",
        "project.MODEL._parameters['weight']": "a tensor of torch.float32 and shape (1, 2), changed",
        "project.MODEL._parameters['bias'].grad": "None -> a tensor of torch.float32 and shape (1,)",
        "project.ARRAY": "an array of float64 and shape (3,), changed",
        "project.RNG": "a random generator, changed",
        "project.OTHERS[6]": "a tensor of torch.float32 and shape (2097152,), changed",
    }


def differences(variables, change, limits=None, literals=()):
    snapshots = Snapshots(lambda module: True)
    (nodes,) = snapshots.take([named(variables)], limits or Limits(10_000, 12))
    change()
    found = snapshots.differences(nodes, named(variables), literals)
    return ["".join(step.text for step in steps) + ": " + in_words(before, after) for steps, before, after, _ in found]


def test_no_string_is_shown_not_even_as_a_new_key():
    tokens, names = {"old": "hunter1"}, set()

    def change():
        tokens.update({"old": "hunter2", "hunter3": 1, ("hunter4",): 2, "spelled": b"hunter5"})
        names.add("hunter6")

    assert differences({"tokens": tokens, "names": names}, change, literals={"spelled"}) == [
        ".tokens['old']: a str of length 7, changed",
        ".tokens[...]: missing -> 1",
        ".tokens[...]: missing -> 2",
        ".tokens['spelled']: missing -> a bytes of length 7",
        ".names: a set of 0 items -> a set of 1 item",
    ]


def test_none_of_the_users_code_runs():
    calls = []
    names = ["__repr__", "__str__", "__len__", "__iter__", "__bool__", "__eq__", "__getattr__", "items", "keys"]
    spies = {name: lambda *args, name=name: calls.append(name) for name in [*names, "__getattribute__"]}
    meta = type("Meta", (type,), {**spies, "__hash__": lambda cls: calls.append("hash") or 0})
    members = {**spies, "__hash__": lambda self: 0, "__class__": property(lambda self: calls.append("class"))}
    classes = [meta("Spy", (base,), dict(members)) for base in (object, dict, list, set, str, int, float, tuple)]
    objects = [type.__call__(cls) for cls in classes]
    variables = {"classes": classes, "objects": objects, "keys": {objects[0]: 1, classes[0]: 2}, "set": {objects[0]}}
    calls.clear()
    found = differences(variables, lambda: list.append(objects[2], 1))
    assert (found, calls) == ([".objects[2]: a Spy of 0 items -> a Spy of 1 item"], [])


def test_walk_is_bounded():
    cycle, huge, near = [], dict.fromkeys(range(100_000)), {}
    cycle.append(cycle)
    deep = innermost = []
    for _ in range(5000):
        innermost.append(innermost := [])

    def change():
        huge[-1] = near[1] = innermost.append(1)

    found = differences({"cycle": cycle, "huge": huge, "deep": deep, "near": near}, change, Limits(100, 12))
    assert found == [".huge: a dict of 100000 items -> a dict of 100001 items", ".near[1]: missing -> None"]


def test_five_paths_are_shown_and_first_those_that_the_victim_uses():
    changes = [
        Change("a.UNUSED", "", ("UNUSED",), IN_THE_PROJECT),
        Change("rng", "", ("rng",), COMMON),
        Change("other_rng", "", ("other_rng",), COMMON),
        Change("default_dtype", "", ("default_dtype",), EVERYWHERE),
        Change("library.cache", "", ("cache",), IF_USED),
        *(Change(f"a.MODEL.{name}", "", ("MODEL", name), IN_THE_PROJECT) for name in ("x", "y", "z", "width")),
    ]
    lines = Observations(changes, {"victim": {"MODEL", "width", "rng"}}).changes_for("victim")
    assert lines == ["a.MODEL.width: ", "a.MODEL.x: ", "default_dtype: ", "rng: ", "a.UNUSED: "]
