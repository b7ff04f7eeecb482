"""Tells the reference of its larger batch, as the script's author would by changing the batch size.

Scripts use that number beyond the loader, as in `out.view(batch_size, -1)` or `seen += batch_size * world_size`.
Each read of a name for it gives the joined size in place of a rank's. This is a guess, so it is only a second opinion.
"""

import ast
import re

from instep.check.scaling import events
from instep.check.scaling.probes import journal
from instep.instrument import source_rewriting

_NAME = re.compile(r"B|BATCH|(?i:(\w+_)?(\w*batch_?(size|sz|gpu|per)|bsz|bs|(micro|mini|local|train)_?batch)(_\w+)?)")
_MEASURED = re.compile(r"\.shape\b|\.size\(|\blen\(")


def install(sizes: events.Sizes) -> None:
    journal.once(events.Feature("told-its-batch", None))
    source_rewriting.add_pass(f"batch-{sizes.own}-as-{sizes.joined}", lambda tree, text: rewrite(sizes, tree))


def rewrite(sizes: events.Sizes, tree: ast.Module) -> ast.Module:
    _Reads(tree, sizes).visit(tree)
    return tree


class _Reads(ast.NodeTransformer):
    def __init__(self, tree: ast.Module, sizes: events.Sizes) -> None:
        self._swap = f"lambda n: {sizes.joined} if n.__class__ is (0).__class__ and n == {sizes.own} else n"
        self._given = {_name_of(size) for call in ast.walk(tree) for size in _batch_sizes_in(call)} - {""}
        self._measured = _measured_in(tree.body)

    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, ast.pattern):
            return node
        outer = self._measured
        if isinstance(node, ast.FunctionDef):
            self._measured = _measured_in(node.body)
        self.generic_visit(node)
        self._measured = outer
        name = _name_of(node)
        if not (name in self._given or _NAME.fullmatch(name)) or (isinstance(node, ast.Name) and name in outer):
            return node
        call = ast.parse(f"({self._swap})()", mode="eval").body
        for each in ast.walk(call):
            ast.copy_location(each, node)
        call.args = [node]  # type: ignore[attr-defined]
        return call


def _name_of(node: ast.AST) -> str:
    """Of a variable, an attribute or a key that is being read."""
    match node:
        case ast.Name(id=name, ctx=ast.Load()) | ast.Attribute(attr=name, ctx=ast.Load()):
            return name
        case ast.Subscript(slice=ast.Constant(value=str(key)), ctx=ast.Load()):
            return key
    return ""


def _batch_sizes_in(node: ast.AST) -> list[ast.expr]:
    if not isinstance(node, ast.Call):
        return []
    positional = node.args[1:2] if _name_of(node.func) in ("DataLoader", "BatchSampler") else []
    return positional + [keyword.value for keyword in node.keywords if keyword.arg == "batch_size"]


def _measured_in(statements: list[ast.stmt]) -> set[str]:
    """Variables that are taken from a tensor's shape. They are right as they are, even for a short last batch."""
    own = (each for each in statements if not isinstance(each, ast.FunctionDef | ast.ClassDef))
    assignments = (node for each in own for node in ast.walk(each) if isinstance(node, ast.Assign))
    targets = (each.targets[0] for each in assignments if _MEASURED.search(ast.unparse(each.value)))
    return {node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)}
