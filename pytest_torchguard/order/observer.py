"""Inside a replay: what is compared before and after the culprits.

The project's modules are followed deeply, and the libraries that they import a little. `replaced.py` has the rest.
"""

import functools
import logging
import os
import sys
from collections.abc import Callable, Container, Iterator
from types import ModuleType
from typing import Any, NamedTuple

from pytest_torchguard.heap.handles import attributes, is_a
from pytest_torchguard.order.changes import COMMON, EVERYWHERE, IF_USED, IN_THE_PROJECT, Change, Ranks
from pytest_torchguard.order.replaced import Replacements
from pytest_torchguard.order.snapshot import Limits, Nodes, Parts, Snapshots
from pytest_torchguard.order.values import MISSING, Step, in_words, named, parts_of
from pytest_torchguard.system.source_files import CodeOrigin, SourceFiles

_DEEPLY, _A_LITTLE, _NO_FURTHER = Limits(200_000, 12), Limits(20_000, 3), Limits(0, 0)
_RUNNERS = ("_pytest", "pytest", "pluggy", "pytest_torchguard")
#: The call that shows each global random generator's state, and the variable that has the generator.
_GENERATORS = {
    "random.getstate()": ("random", "_inst"),
    "numpy.random.get_state()": ("numpy.random.mtrand", "_rand"),
    "torch.random.get_rng_state()": ("torch", "default_generator"),
}


class _Root(NamedTuple):
    #: What the paths of its parts begin with.
    path: str
    #: Gives None once the root is gone.
    parts: Callable[[], Parts | None]
    ranks: Ranks


def generators() -> Iterator[tuple[Step, object]]:
    for path, (module, variable) in _GENERATORS.items():
        if (generator := attributes(sys.modules.get(module)).get(variable)) is not None:
            yield Step(path, path), generator


def _process() -> Parts:
    for name in "path", "meta_path":
        yield Step(f"sys.{name}", name), vars(sys).get(name)
    yield Step("logging.root.manager.disable", "disable"), logging.root.manager.disable
    for name, value in dict(os.environ).items():
        if name != "PYTEST_CURRENT_TEST":
            yield Step(f"os.environ[{name!r}]", name), value


def _loggers() -> list[_Root]:
    found = {f"logging.getLogger({name!r})": each for name, each in list(logging.root.manager.loggerDict.items())}
    return [
        _Root(path, functools.partial(parts_of, logger), EVERYWHERE)
        for path, logger in {"logging.root": logging.root, **found}.items()
        if is_a(logger, logging.Logger)
    ]


def _globals(module: ModuleType) -> Parts:
    """A module among them is a root of its own."""
    return [(step, value) for step, value in named(attributes(module)) if type(value) is not ModuleType]


def _public_globals(module: ModuleType) -> Parts:
    return [(step, value) for step, value in _globals(module) if not step.is_private]


def _file_of(name: str) -> str:
    file = attributes(sys.modules.get(name)).get("__file__")
    return file if type(file) is str else "<none>"


class Observer:
    def __init__(self, sources: SourceFiles, test_files: Container[str]) -> None:
        self._sources = sources
        self._test_files = test_files
        self._snapshots = Snapshots(functools.cache(self._is_own))
        self._replacements = Replacements(sources)
        self._taken: list[tuple[_Root, Nodes]] = []
        #: The modules that have been noted, and the paths of the roots that have.
        self._modules: dict[str, ModuleType] = {}
        self._paths: set[str] = set()
        self._importing: list[str] = []
        self._take([_Root("", generators, COMMON), _Root("", _process, EVERYWHERE)], _NO_FURTHER)
        self._note_new_modules()

    def _is_own(self, name: str) -> bool:
        return self._sources.code_origin(_file_of(name)) is CodeOrigin.USER

    def _take(self, roots: list[_Root], limits: Limits) -> None:
        roots = [root for root in roots if root.path not in self._paths]
        self._paths.update(root.path for root in roots if root.path)
        self._taken += zip(roots, self._snapshots.take([root.parts() or () for root in roots], limits), strict=True)

    def import_begins(self, name: str) -> Callable[[], None]:
        """A culprit may import a module and then change it. So each is noted as its import has left it."""
        self._importing.append(name)

        def end() -> None:
            self._importing.remove(name)
            if all(map(self._is_own, self._importing)):  # else a library has not finished setting itself up
                self._note_new_modules()

        return end

    def _note_new_modules(self) -> None:
        modules, own = self._modules, []
        for name, module in list(sys.modules.items()):
            if name not in modules and name not in self._importing and is_a(module, ModuleType):
                modules[name] = module
                if self._is_own(name):
                    own.append(name)
                elif name.partition(".")[0] not in _RUNNERS:
                    self._replacements.add_library(name, module)
        self._take(_loggers(), _NO_FURTHER)
        # Test files last, so that what they import is named after the module that it comes from.
        own.sort(key=lambda name: self._sources.short(_file_of(name)) in self._test_files)
        self._take([_Root(name, functools.partial(_globals, modules[name]), IN_THE_PROJECT) for name in own], _DEEPLY)
        values: list[Any] = [value for name in own for value in list(attributes(modules[name]).values())]
        imported = {vars(each).get("__name__"): each for each in values if type(each) is ModuleType and each is not sys}
        roots = [_Root(str(name), functools.partial(_public_globals, each), IF_USED) for name, each in imported.items()]
        self._take([root for root in roots if root.path not in (*self._importing, *_RUNNERS)], _A_LITTLE)

    def add_fixture(self, name: str, cached: Callable[[], list[object]]) -> None:
        """A wider fixture has been set up. `cached` gives a list with its value, or an empty one after its teardown."""
        step = Step(f"<fixture {name}>", name)
        self._take([_Root("", lambda: [(step, value) for value in cached()] or None, IN_THE_PROJECT)], _DEEPLY)

    def changes(self, literals: Container[str]) -> Iterator[Change]:
        """`literals` are the strings in the culprits' code."""
        yield from self._replacements.changes()
        (untouched,) = self._snapshots.take([parts_of(logging.Logger(""))], _NO_FURTHER)
        new_loggers = [(root, untouched) for root in _loggers() if root.path not in self._paths]
        for root, nodes in *self._taken, *new_loggers:
            parts = root.parts()
            for each in () if parts is None else self._snapshots.differences(nodes, parts, literals):
                if root.parts is generators and each.before is MISSING:
                    continue  # its library has only now been imported
                path, names = "".join(step.text for step in each.steps), [step.name for step in each.steps if step.name]
                ranks = COMMON if each.is_equal else root.ranks
                yield Change(root.path + path, in_words(each.before, each.after), tuple(names), ranks)
