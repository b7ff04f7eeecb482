"""Has a script that starts a constant number of ranks start one, as its author would by changing that constant."""

import ast

from instep.check.scaling.probes import journal
from instep.instrument import source_rewriting


def install() -> None:
    source_rewriting.add_pass(f"one-of-{journal.orders.own_ranks}", _rewrite)


def _rewrite(tree: ast.Module, text: str) -> ast.Module:
    for constant in _constants(tree):
        if (
            isinstance(constant, ast.Constant)
            and type(constant.value) is int
            and constant.value == journal.orders.own_ranks
        ):
            constant.value = 1
    return tree


def _constants(tree: ast.Module) -> list[ast.expr]:
    """A bare `nprocs=2` is left alone: other twos in the script may stand for it, and cannot be told from the rest."""
    found: list[ast.expr] = []
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        given = {keyword.arg: keyword.value for keyword in call.keywords}
        count, passed = given.get("nprocs"), getattr(given.get("args"), "elts", [])
        if isinstance(count, ast.Name | ast.Attribute):
            found += _values_of(tree, count.id if isinstance(count, ast.Name) else count.attr)
        elif count and len(same := [each for each in passed if ast.dump(each) == ast.dump(count)]) == 1:
            found += [count, *same]
    return found


def _values_of(tree: ast.Module, name: str) -> list[ast.expr]:
    """What is assigned to the name, or is the default of the command-line option of that name."""
    found = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                pairs = zip(getattr(target, "elts", [target]), getattr(node.value, "elts", [node.value]), strict=False)
                found += [value for each, value in pairs if ast.unparse(each).rpartition(".")[2] == name]
        elif isinstance(node, ast.Call) and any(_names_option(each, name) for each in node.args):
            found += [keyword.value for keyword in node.keywords if keyword.arg == "default"]
    return found


def _names_option(argument: ast.expr, name: str) -> bool:
    return isinstance(argument, ast.Constant) and str(argument.value).replace("-", "_") == f"__{name}"
