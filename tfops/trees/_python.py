"""The children of a Python syntax node, with marks where they alone don't show its structure.

`ast.iter_child_nodes` joins all of a node's fields into one list, and skips those that hold no
node. So `x[1:]` and `x[:1]` have the same children, and so have `f(a=b)` and `f(**b)`.
"""

import ast
import functools
from collections.abc import Iterator
from typing import Any

# Fields whose nodes could pass for those of a field beside them. They go under a mark.
_GROUPS = {
    *("orelse", "finalbody", "upper", "step", "returns", "default_value"),
    *("posonlyargs", "vararg", "kwonlyargs", "kw_defaults", "kwarg", "kwd_patterns"),
}
# Fields that hold no node, but stand for a keyword or an operator. They give a mark if set.
_FLAGS = {
    "alias": "asname",
    "comprehension": "is_async",
    "ExceptHandler": "name",
    "MatchAs": "name",
    "MatchMapping": "rest",
    "MatchStar": "name",
}


def marked_children(node: ast.AST) -> Iterator[ast.AST]:
    for field, value in ast.iter_fields(node):
        # None in a list stands for `**` among a dict's keys, or for an argument with no default.
        items = value if isinstance(value, list) else [] if value is None else [value]
        nodes = [_mark("empty") if x is None else x for x in items]
        nodes = [x for x in nodes if isinstance(x, ast.AST)]
        if field in _GROUPS and nodes and not isinstance(node, ast.IfExp):
            yield _mark(field, nodes)
        else:
            yield from nodes
        yield from map(_mark, _flags(node, field, value))


def _flags(node: ast.AST, field: str, value: Any) -> list[str]:
    """The marks for a field that holds no node."""
    match node, field:
        case ast.keyword(), "arg":
            return ["empty"] * (value is None)
        case ast.ImportFrom(), "module":
            return ["empty"] * (value is None)
        case ast.ImportFrom(), "level":
            return ["level"] * (value or 0)
        case ast.alias(), "name":
            return ["star"] * (value == "*")
        case ast.FormattedValue(), "conversion":
            return [f"conversion_{chr(value)}"] if value > 0 else []
        case ast.Global() | ast.Nonlocal(), "names":
            return ["name"] * (len(value) - 1)
    return [field] if value and _FLAGS.get(type(node).__name__) == field else []


def _mark(name: str, children: list[ast.AST] | None = None) -> ast.AST:
    return _mark_class(name)(children or [])


@functools.cache
def _mark_class(name: str) -> type[Any]:
    return type(name, (ast.AST,), {"_fields": ("children",)})
