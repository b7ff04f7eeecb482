"""Refuses a script's own sum or gather over the ranks of values that every rank already holds in full.

Without make_exact each rank collects its own share, so scripts combine them at the end of an epoch.
"""

import ast
from collections.abc import Collection
from contextlib import suppress
from itertools import dropwhile, takewhile
from types import CodeType, FrameType

from instep.exact.errors import SharedError
from instep.exact.script import source
from instep.exact.script.data_flow import Scope, SourceDataFlow, Value, mixed
from instep.exact.script.places import VariablePath
from instep.library import control_flow
from instep.library.generators import is_scripts

_COMBINING = "allreduce", "reduce", "gather", "allgather", "_allgather", "all_gather"  # how their names begin
_FORWARDING = "torch.", "accelerate."  # they pass a script's value on
_REPEATABLE = frozenset(["MAX", "MIN", "BAND", "BOR"])  # of ReduceOp: copies of a value do not change the result
_RANKS = frozenset(["get_rank", "global_rank", "local_rank", "process_index", "local_process_index"])
_COUNTED_TWICE = (
    "{}:{} combines `{}` over the ranks, but under make_exact every rank already holds the values of all batches, so "
    "each would count once for each rank. Remove that call, and any division by the number of ranks"
)


class DoubleCounting:
    def __init__(self, owner: object, collected: Collection[str]) -> None:
        """`collected` are the dotted names of the owner's attributes that hold such values. They may become more."""
        self._owner, self._collected = owner, collected
        self._cleared: set[tuple[CodeType, int, CodeType, int]] = set()

    def before_collective(self, name: str) -> None:
        if not self._collected or not name.startswith(_COMBINING):
            return
        callers = list(dropwhile(_is_forwarding, control_flow.frames()[::-1]))
        scripts = list(takewhile(lambda each: is_scripts(each.f_code, each.f_globals), callers))
        if not scripts:
            return
        caller, hook = scripts[0], scripts[-1]
        if (key := (caller.f_code, caller.f_lasti, hook.f_code, len(self._collected))) in self._cleared:
            return
        flow = _Arguments(caller)
        with suppress(Exception):  # reading an odd script must not end its training
            flow.run(hook, source.body(hook))
        # A script that takes its rank's share of them has something to combine.
        for path in sorted(map(self._dotted, flow.places)) if flow.rank not in flow.places else ():
            if path and any(f"{path}.".startswith(f"{each}.") for each in self._collected):
                raise SharedError(_COUNTED_TWICE.format(caller.f_code.co_filename, caller.f_lineno, path))
        self._cleared.add(key)

    def _dotted(self, place: VariablePath) -> str:
        """From the owner on. Empty for what it does not hold."""
        keys: list[str] = []
        while isinstance(place.holder, VariablePath):
            keys.insert(0, str(place.key))
            if (place := place.holder).value is self._owner:
                return ".".join(keys)
        return ""


class _Arguments(SourceDataFlow):
    """What the arguments of the call that a frame is making are computed from."""

    def __init__(self, caller: FrameType) -> None:
        super().__init__()
        self._code, self._line = caller.f_code, caller.f_lineno
        self.rank = VariablePath.of(None, "the rank")
        self.places: set[VariablePath] = set()

    def on_call(self, function: Value, node: ast.Call, scope: Scope) -> Value:
        if scope.code is self._code and node.lineno <= self._line <= (node.end_lineno or 0):
            arguments = [*node.args, *(each.value for each in node.keywords if each.arg != "device")]
            is_agree = getattr(function.found, "__module__", None) == "instep.library.branches"
            sums = any(getattr(each, "value", None) == "sum" for each in arguments)
            if (sums or not is_agree) and _REPEATABLE.isdisjoint(getattr(each, "attr", "") for each in arguments):
                self.places |= mixed(self._value(each, scope) for each in arguments).places
        return Value()

    def _value(self, node: ast.AST, scope: Scope) -> Value:
        if getattr(node.func if isinstance(node, ast.Call) else node, "attr", "") in _RANKS:
            return Value(frozenset([self.rank]))
        return super()._value(node, scope)


def _is_forwarding(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(_FORWARDING)
