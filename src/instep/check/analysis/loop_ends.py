"""Whether a loop of the user's can end before its iterable does."""

import ast
from pathlib import Path

from instep.check.shorten import rewriting
from instep.report.places import Place

_ENDS_EARLY = (ast.Break, ast.Return, ast.Yield, ast.YieldFrom, ast.Raise)
# Functions of Python, tqdm, rich and torch that pass on all of their argument.
_WHOLE = {"enumerate", "tqdm", "trange", "track", "range", "len", "iter", "split", "chunk"}


def runs_to_its_end(place: Place | None) -> bool:
    """Whether this is a `for` statement that only its iterable can end."""
    try:
        tree = ast.parse(Path(place.file).read_bytes() if place else "")
    except (OSError, SyntaxError):
        return False
    nodes = ast.walk(tree)
    loop = next((node for node in nodes if isinstance(node, ast.For) and place and node.lineno == place.line), None)
    if loop is None or any(isinstance(node, _ENDS_EARLY) for node in ast.walk(loop)):
        return False
    calls = [ast.unparse(node.func).rpartition(".")[2] for node in ast.walk(loop.iter) if isinstance(node, ast.Call)]
    return (_WHOLE - rewriting.defined_names(tree)).issuperset(calls)
