"""What a function's source says about one of its lines: does it run only while something is still missing?"""

import ast
import functools
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pytest_torchguard.system.unmocked import read_file

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_LOOKUP_ERRORS = {"KeyError", "AttributeError", "NameError", "LookupError"}


class Conditions(NamedTuple):
    #: The variables and attributes that must be empty for the line to run: `POOL`, under `if POOL is None:`.
    missing: frozenset[str] = frozenset()
    #: Those of them that are globals which the function assigns. It will not come here a second time.
    filled_globals: frozenset[str] = frozenset()
    #: The globals and attributes that the function assigns without looking whether they are empty.
    replaced: frozenset[str] = frozenset()
    #: Whether the function is a global with no parameters, under `functools.cache` or `lru_cache`.
    runs_once: bool = False


@functools.lru_cache(1024)
def conditions_at(file: str, line: int) -> Conditions:
    module = _parse(file)
    functions = [node for node in _nodes_around(module, line) if isinstance(node, _Function)]
    if not functions:
        return Conditions()
    function = functions[-1]
    decorators = {_name(decorator, called=True) for decorator in function.decorator_list}
    missing = _missing_at(function, line) | ({function.name} if "cached_property" in decorators else set())
    declared = {name for node in ast.walk(function) if isinstance(node, ast.Global) for name in node.names}
    stores = [
        node
        for node in ast.walk(function)
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store)
        if isinstance(node, ast.Attribute) or node.id in declared
    ]
    takes_nothing = not any(isinstance(node, ast.arg) for node in ast.walk(function.args))
    return Conditions(
        frozenset(missing),
        frozenset(missing & declared & set(map(_name, stores))),
        frozenset(_name(node) for node in stores if _name(node) not in _missing_at(function, node.lineno)),
        function in module.body and takes_nothing and bool(decorators & {"cache", "lru_cache"}),
    )


@functools.lru_cache(16)
def _parse(file: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the import has shown them already
            return ast.parse(read_file(file))
    except (OSError, SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])


def _holds(nodes: Iterable[ast.AST], line: int) -> bool:
    return any(getattr(node, "lineno", 0) <= line <= getattr(node, "end_lineno", 0) for node in nodes)


def _nodes_around(parent: ast.AST, line: int) -> Iterator[ast.AST]:
    """The outermost first."""
    for node in ast.iter_child_nodes(parent):
        if not hasattr(node, "lineno") or _holds([node], line):
            yield node
            yield from _nodes_around(node, line)


def _missing_at(function: _Function, line: int) -> set[str]:
    names = {name for node in (function, *_nodes_around(function, line)) for name in _missing_by(node, line)}
    # After `pool = POOLS.get(name)`, a test of `pool` is a test of `POOLS`.
    for node in ast.walk(function) if names else ():
        if isinstance(node, ast.Assign) and node.lineno < line and names & set(map(_name, node.targets)):
            names.add(_name(node.value))
    return names - {""}


def _missing_by(node: ast.AST, line: int) -> Iterator[str]:
    """What this node, which holds the line, requires to be missing."""
    if isinstance(node, ast.If | ast.IfExp):
        for branch, outcome in (node.body, True), (node.orelse, False):
            if _holds(branch if isinstance(branch, list) else [branch], line):
                yield from _missing_if(node.test, outcome)
    elif isinstance(node, ast.BoolOp) and isinstance(node.op, ast.Or) and _holds(node.values[1:], line):
        yield from _missing_if(node.values[0], False)
    elif isinstance(node, ast.Try) and _holds(node.handlers, line):
        yield from _looked_up(node)
    for _, block in ast.iter_fields(node):
        if isinstance(block, list) and _holds(block, line):
            for earlier in (each for each in block if isinstance(each, ast.stmt) and (each.end_lineno or 0) < line):
                if isinstance(earlier, ast.If) and isinstance(earlier.body[-1], ast.Return):
                    yield from _missing_if(earlier.test, False)
                elif isinstance(earlier, ast.Try) and isinstance(earlier.body[-1], ast.Return):
                    yield from _looked_up(earlier)


def _missing_if(test: ast.expr, outcome: bool) -> Iterator[str]:
    """What is missing when the test has this outcome."""
    match test:
        case ast.UnaryOp(op=ast.Not()):
            yield from _missing_if(test.operand, not outcome)
        case ast.BoolOp():
            yield from (name for value in test.values for name in _missing_if(value, outcome))
        case ast.Compare(ops=[ast.In() | ast.NotIn() as operator], comparators=[container]):
            if isinstance(operator, ast.NotIn) == outcome:
                yield _name(container)
        case ast.Compare(ops=[operator], comparators=[other]):
            if isinstance(operator, ast.Is | ast.IsNot) or (isinstance(other, ast.Constant) and not other.value):
                if isinstance(operator, ast.Is | ast.Eq) == outcome:
                    yield _name(test.left)
        case _ if not outcome:
            yield _name(test)


def _looked_up(attempt: ast.Try) -> Iterator[str]:
    caught = {_name(node) for handler in attempt.handlers if handler.type for node in ast.walk(handler.type)}
    if caught & _LOOKUP_ERRORS:
        yield from (_name(each.value) for each in attempt.body if isinstance(each, ast.Return | ast.Assign | ast.Expr))


def _name(node: ast.AST | None, *, called: bool = False) -> str:
    """The variable or attribute that an expression looks at: `pools`, for `self.pools.get(name)`."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name
        case ast.Call(func=function) if called:
            return _name(function)
        case ast.Call(func=ast.Name(id="hasattr" | "getattr"), args=[_, ast.Constant(value=str(name)), *_]):
            return name
        case ast.Call(func=ast.Name(id="len"), args=[inner]) | ast.Call(func=ast.Attribute(value=inner)):
            return _name(inner)
        case ast.Subscript(value=inner) | ast.NamedExpr(value=inner):
            return _name(inner)
    return ""
