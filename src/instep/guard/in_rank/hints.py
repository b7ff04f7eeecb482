"""What the text of the user's code suggests. These choose where markers go and rank guesses; they prove nothing."""

import ast
import re
from typing import Any

from instep.guard.events import Act, Hint
from instep.guard.in_rank import syntax
from instep.report.places import char_columns

_WEIGHT_CALLS = {"load_state_dict", "reset_parameters", "vector_to_parameters", "load_state", "apply", "copy_to"}
_DRAWS = re.compile(r"rand(n|int|perm)?(_like)?|(bernoulli|normal|uniform|random|multinomial|dropout)_?")
_NOT_WRITES = {"retain_grad_", "detach_", "share_memory_"}
_CUTS = {"detach", "no_grad", "requires_grad_", "requires_grad", "set_grad_enabled", "zeros", "zeros_like", "tensor"}


def excerpt(node: Any, lines: list[str]) -> tuple[int, str, tuple[int, int] | None]:
    """A node's first line: its number, its text, and the node's columns in it."""
    if not hasattr(node, "lineno"):
        return 1, "", None
    source = lines[node.lineno - 1].rstrip()
    end = node.end_col_offset if node.end_lineno == node.lineno else None
    return node.lineno, source, char_columns(source, node.col_offset, end)


def _words(node: ast.AST) -> list[str]:
    """`a.b[0].c()` gives a, b and c."""
    match node:
        case ast.Name(word):
            return [word]
        case ast.Attribute(inner, word):
            return [*_words(inner), word]
        case ast.Subscript(inner, ast.Constant(str(word))):
            return [*_words(inner), word]
        case ast.Call(inner) | ast.Subscript(inner):
            return _words(inner)
    return [""]


def of_site(node: ast.AST) -> Hint:
    if hasattr(node, "generators"):
        return "inline"
    if not isinstance(node, (ast.If, ast.IfExp)):
        return ""
    arms = [*node.body, *node.orelse] if isinstance(node, ast.If) else [node.body, node.orelse]
    nodes = syntax.walk(*(arm for arm in arms if not isinstance(arm, ast.If)))
    accesses = [each for each in nodes if type(each) in (ast.Attribute, ast.Subscript)]
    if any(isinstance(each, ast.Attribute) and each.attr in _CUTS for each in accesses):
        return "cuts-graph"
    return "sets-flag" if any(isinstance(each.ctx, ast.Store) for each in accesses) else ""


def turns_grad_off(*contexts: ast.expr) -> bool:
    return any(_words(each)[-1] in ("no_grad", "inference_mode") for each in contexts)


def act_of(node: ast.stmt, below: list[Any], no_grad: bool) -> Act | None:
    """Whether a statement seems to write to weights, gradients or hyperparameters, or to draw random numbers."""
    if write := _write_of(node, no_grad):
        return write
    for each in below:
        if type(each) is ast.Call and _DRAWS.fullmatch(_words(each.func)[-1]):
            return "draw"
    return None


def _write_of(node: ast.stmt, no_grad: bool) -> Act | None:
    match node:
        case ast.Assign([target], ast.Constant(None)):
            return None
        case ast.Assign([ast.Subscript() as target]) | ast.AugAssign(target) if no_grad:
            return _act_on(_words(target)[1:]) or "weights"
        case ast.Assign([target], value) | ast.AugAssign(target, _, value):
            return _act_on(_words(target)[1:]) or (_act_of_call(value) if isinstance(value, ast.Call) else None)
        case ast.Expr(ast.Call() as call):
            return _act_of_call(call)
    return None


def _act_on(words: list[str]) -> Act | None:
    if "grad" in words or "requires_grad" in words:
        return "gradients"
    if words[-1:] in (["lr"], ["momentum"], ["weight_decay"], ["betas"]):
        return "hyperparameters"
    return "weights" if {"data", "weight", "bias"} & {*words} else None


def _act_of_call(call: ast.Call) -> Act | None:
    *owners, name = _words(call.func)
    owner = " ".join(owners).lower()
    if name.startswith(("clip_grad", "unscale_", "requires_grad_")):
        return "gradients"
    steps_other = name.startswith("step") and not re.search("opt|scaler|env|prof", owner)
    if steps_other or ("sched" in owner and name.startswith(("step", "load_state_dict"))):
        return "hyperparameters"
    if name in _WEIGHT_CALLS and (name != "apply" or any("init" in _words(each)[-1] for each in call.args)):
        return "weights"
    if name.endswith("_") and not name.endswith("__") and name not in _NOT_WRITES:
        return "gradients" if "grad" in owners else "weights"
    return None
