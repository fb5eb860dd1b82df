"""Finds, in the source of a module's ``forward``, the children that it calls on one tensor."""

import ast
import inspect
import textwrap
from collections.abc import Callable, Collection, Iterator
from functools import cache
from typing import NamedTuple

from torch import nn

_METADATA = ("shape", "size", "dim", "ndim", "dtype", "device")
_FIELDS_LAST = ("targets", "target")  # An assignment's value is worked out first.
_EVERY_VARIABLE = "*"
_Branches = tuple[tuple[int, str], ...]


class _Use(NamedTuple):
    variable: str
    child: str | None  # ``self.child(variable)``. None for any other use, which may change it.
    branches: _Branches  # The conditionals and loops that it lies in.


def siblings_sharing_an_input(parent: nn.Module, children: Collection[str]) -> list[list[str]]:
    """Groups of two or more ``children``, in calling order. When the first is called, all are.

    With no source, as at a prompt, there are none.
    """
    harmless = {name for name, child in parent._modules.items() if isinstance(child, nn.Linear)}
    harmless |= {name for name, value in vars(parent).items() if value is None}
    groups: list[list[str]] = []
    open_groups: dict[str, tuple[_Branches, list[str]]] = {}
    for variable, child, branches in _uses_in(type(parent).forward):
        if variable == _EVERY_VARIABLE:
            open_groups.clear()
        elif child is None or (child not in children and child not in harmless):
            open_groups.pop(variable, None)
        elif child in children:
            first_branches, group = open_groups.get(variable, ((), []))
            if not group or branches != first_branches[: len(branches)]:
                groups.append(group := [])
                open_groups[variable] = branches, group
            group.append(child)
    calls = [child for group in groups for child in group]
    return [
        group
        for group in groups
        if len(group) > 1 and all(calls.count(child) == 1 for child in group)
    ]


@cache
def _uses_in(forward: Callable[..., object]) -> list[_Use]:
    try:
        function = ast.parse(textwrap.dedent(inspect.getsource(forward))).body[0]
    except (OSError, SyntaxError, TypeError):
        return []
    return list(_uses(function, ()))


def _uses(node: ast.AST, branches: _Branches) -> Iterator[_Use]:
    """In the order of evaluation."""
    match node:
        case ast.Call(ast.Attribute(ast.Name("self"), child), [ast.Name(variable)], []):
            yield _Use(variable, child, branches)
        case ast.Attribute(ast.Name(), attribute) if attribute in _METADATA:
            pass
        case ast.Name(variable):
            yield _Use(variable, None, branches)
        case ast.With(items, body):  # It may change the autocast, or the stream.
            yield _Use(_EVERY_VARIABLE, None, branches)
            for inner_node in (*items, *body):
                yield from _uses(inner_node, branches)
            yield _Use(_EVERY_VARIABLE, None, branches)
        case _:
            for field, value in sorted(ast.iter_fields(node), key=lambda f: f[0] in _FIELDS_LAST):
                is_optional = field in ("body", "orelse")
                inner = (*branches, (id(node), field)) if is_optional else branches
                for each in value if isinstance(value, list) else [value]:
                    if isinstance(each, ast.AST):
                        yield from _uses(each, inner)
            if _writes_in_place(node):  # Perhaps to a view of the input, under another name.
                yield _Use(_EVERY_VARIABLE, None, branches)


def _writes_in_place(node: ast.AST) -> bool:
    match node:
        case ast.AugAssign() | ast.Subscript(ctx=ast.Store()) | ast.keyword("out" | "inplace"):
            return True
        case ast.Call(ast.Attribute(_, name) | ast.Name(name)):
            return name.endswith("_")
    return False
