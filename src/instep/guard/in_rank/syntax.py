"""Walks syntax trees several times faster than `ast.walk`, as a job may import hundreds of thousands of lines."""

import ast
from functools import cache
from typing import Any

_LEAF_FIELDS = {"ctx", "op", "ops", "id", "attr", "arg", "name", "type_comment"}  # text, operators and contexts


@cache
def fields_of(kind: type) -> tuple[str, ...]:
    """The fields that may hold statements or expressions. There are none for what is not a node."""
    fields = () if kind is ast.Constant else getattr(kind, "_fields", ())
    return tuple(name for name in fields if name not in _LEAF_FIELDS)


def walk(*roots: ast.AST) -> list[Any]:
    """The nodes and all below them, but for operators and contexts. Some items are no nodes, such as None."""
    found: list[Any] = list(roots)
    for node in found:
        for name in fields_of(type(node)):  # type: ignore[arg-type]
            if type(child := getattr(node, name, None)) is list:
                found += child
            elif child is not None:
                found.append(child)
    return found


def contains(kinds: frozenset[type], *roots: ast.AST) -> bool:
    return not (kinds.isdisjoint(map(type, roots)) and kinds.isdisjoint(map(type, walk(*roots))))
