"""Inside a replay: what is compared before and after the culprits.

The project's modules are followed deeply, and a little the libraries that they import or that run for the victim.
`replaced.py` has the rest.
"""

import collections
import functools
import logging
import os
import sys
from collections.abc import Callable, Container, Iterable, Iterator
from types import ModuleType
from typing import NamedTuple

from pytest_torchguard.heap.handles import attributes, is_a, module_file, module_of
from pytest_torchguard.order.changes import (
    COMMON,
    EVERYWHERE,
    IF_USED,
    IN_THE_PROJECT,
    READ_BY_A_LIBRARY,
    Change,
    Ranks,
)
from pytest_torchguard.order.replaced import Replacements
from pytest_torchguard.order.snapshot import Limits, Nodes, Parts, Snapshots
from pytest_torchguard.order.tracing import RUNNERS
from pytest_torchguard.order.values import MISSING, Step, in_words, named, parts_of
from pytest_torchguard.system.source_files import CodeOrigin, SourceFiles

_DEEPLY, _A_LITTLE, _NO_FURTHER = Limits(200_000, 12), Limits(20_000, 3), Limits(0, 0)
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
    #: A name by which the victim's code may use all of it.
    names: tuple[str, ...] = ()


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


def _loggers() -> Iterator[_Root]:
    yield _Root("logging.root", functools.partial(_logger_parts, logging.root), EVERYWHERE)
    for name, logger in list(logging.root.manager.loggerDict.items()):
        if is_a(logger, logging.Logger):
            yield _Root(f"logging.getLogger({name!r})", functools.partial(_logger_parts, logger), EVERYWHERE, (name,))


def _logger_parts(logger: object) -> Parts:
    """Its other attributes lead to every logger, or are caches. pytest adds and removes handlers of its own."""
    fields = {name: attributes(logger).get(name) for name in ("level", "disabled", "propagate", "handlers", "filters")}
    handlers = [each for each in fields["handlers"] or () if not module_of(type(each)).startswith("_pytest.")]
    return named({**fields, "handlers": handlers})


def _globals(module: ModuleType) -> Parts:
    """A module or a global generator among them is a root of its own."""
    apart = {id(generator) for _, generator in generators()}
    members = named(attributes(module))
    return [(step, value) for step, value in members if type(value) is not ModuleType and id(value) not in apart]


def _public_globals(module: ModuleType) -> Parts:
    return [(step, value) for step, value in _globals(module) if not step.is_private]


def _some_globals(module: ModuleType, names: Container[str]) -> Parts:
    """With the attributes of the classes among them, since no walk enters a library's class."""
    for step, value in _globals(module):
        if step.name in names:
            members = parts_of(value) if is_a(value, type) else [(Step(""), value)]
            yield from ((Step(step.text + inner.text, inner.name or step.name), each) for inner, each in members)


class Observer:
    def __init__(self, sources: SourceFiles, test_files: Container[str], reads: Iterable[tuple[str, str]]) -> None:
        """`reads` are the globals that libraries are known to read for the victims, each as a module and a name."""
        self._reads: dict[str, set[str]] = collections.defaultdict(set)
        for module, name in reads:
            self._reads[module].add(name)
        self._sources = sources
        self._test_files = test_files
        self._snapshots = Snapshots(functools.cache(self._is_own))
        self._replacements = Replacements(sources)
        self._taken: list[tuple[_Root, Nodes]] = []
        #: Those that have been noted.
        self._modules: set[str] = set()
        self._importing: list[str] = []
        self._take([_Root("", generators, COMMON), _Root("", _process, EVERYWHERE)], _NO_FURTHER)
        self._note_new_modules()

    def _is_own(self, name: str) -> bool:
        return self._sources.code_origin(module_file(name)) is CodeOrigin.USER

    def _is_a_test_file(self, name: str) -> bool:
        return self._sources.short(module_file(name)) in self._test_files

    def _take(self, roots: list[_Root], limits: Limits) -> None:
        self._taken += zip(roots, self._snapshots.take([root.parts() or () for root in roots], limits), strict=True)

    def _untaken(self, roots: Iterable[_Root]) -> list[_Root]:
        taken = {(root.path, root.ranks) for root, _ in self._taken}
        return [root for root in roots if (root.path, root.ranks) not in taken]

    def import_begins(self, name: str) -> Callable[[], None]:
        """A culprit may import a module and then change it. So each is noted as its import has left it."""
        self._importing.append(name)
        count = len(sys.modules)

        def end() -> None:
            self._importing.remove(name)
            if all(map(self._is_own, self._importing)):  # else a library has not finished setting itself up
                self._replacements.imported.update([name] if self._is_own(name) else list(sys.modules)[count:])
                self._note_new_modules()

        return end

    def _note_new_modules(self) -> None:
        loaded = {name: each for name, each in list(sys.modules.items()) if name not in self._modules}
        new = {name: each for name, each in loaded.items() if is_a(each, ModuleType) and name not in self._importing}
        self._modules.update(new)
        self._take(self._untaken(_loggers()), _NO_FURTHER)
        # Test files last, so that what they import is named after the module that it comes from.
        own = sorted(filter(self._is_own, new), key=self._is_a_test_file)
        self._replacements.modules |= {name: new[name] for name in own if self._is_a_test_file(name)}
        self._take([_Root(name, functools.partial(_globals, new[name]), IN_THE_PROJECT) for name in own], _DEEPLY)
        libraries = {name: new[name] for name in new if name not in own and name.split(".")[0] not in RUNNERS}
        for name, module in libraries.items():
            self._replacements.add_library(name, module)
        self._take([*self._read_by(libraries), *self._untaken(self._imported_by(own))], _A_LITTLE)

    def _read_by(self, libraries: dict[str, ModuleType]) -> Iterator[_Root]:
        for name in sorted(libraries.keys() & self._reads.keys()):
            yield _Root(name, functools.partial(_some_globals, libraries[name], self._reads[name]), READ_BY_A_LIBRARY)

    def _imported_by(self, own: list[str]) -> Iterator[_Root]:
        values = [value for name in own for value in list(attributes(sys.modules[name]).values())]
        for name, module in {vars(each).get("__name__"): each for each in values if type(each) is ModuleType}.items():
            if name in self._modules and name not in ("sys", *RUNNERS) and not self._is_own(name):
                yield _Root(str(name), functools.partial(_public_globals, module), IF_USED)

    def add_fixture(self, name: str, cached: Callable[[], list[object]]) -> None:
        """A wider fixture has been set up. `cached` gives a list with its value, or an empty one after its teardown."""
        step = Step(f"<fixture {name}>", name)
        self._take([_Root("", lambda: [(step, value) for value in cached()] or None, IN_THE_PROJECT)], _DEEPLY)

    def changes(self, literals: Container[str]) -> Iterator[Change]:
        """`literals` are the strings in the culprits' code."""
        yield from self._replacements.changes()
        (untouched,) = self._snapshots.take([_logger_parts(logging.Logger(""))], _NO_FURTHER)
        new_loggers = [(root, untouched) for root in self._untaken(_loggers())]
        for root, nodes in *self._taken, *new_loggers:
            parts = root.parts()
            for each in () if parts is None else self._snapshots.differences(nodes, parts, literals):
                if root.parts is generators and each.before is MISSING:
                    continue  # its library has only now been imported
                path, names = "".join(step.text for step in each.steps), [step.name for step in each.steps if step.name]
                ranks = COMMON if each.is_equal else root.ranks
                yield Change(root.path + path, in_words(each.before, each.after), (*root.names, *names), ranks)
