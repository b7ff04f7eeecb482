"""Follows the conditions of a script's saves, and makes one come true: by a comparison's result, or by a signal."""

import ast
import builtins
import operator
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from xxhash import xxh3_64_hexdigest

from instep.check import events as check_events
from instep.check.launch import rank
from instep.check.probes import journal as check_journal
from instep.check.probes import position
from instep.check.resume import events
from instep.check.resume.probes.driver_line import DriverLine
from instep.check.resume.probes.steps import TrainingStepProbe
from instep.check.shorten import rewriting
from instep.instrument import source_rewriting, user_code
from instep.instrument.journal import Journal, shielded
from instep.instrument.probe import Handle, Probe

_HOOK = "__instep_conditions__"
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    **{name: getattr(operator, name.lower()) for name in ("Eq", "Lt", "Gt")},
    "NotEq": operator.ne,
    "LtE": operator.le,
    "GtE": operator.ge,
    "In": lambda item, items: item in items,
    "NotIn": lambda item, items: item not in items,
}
_STARTS_A_PROGRAM = {"subprocess.Popen", "os.system", "os.exec", "os.posix_spawn"}
_SENDS_A_SIGNAL = {"os.kill", "os.killpg"}


class ConditionProbe(Probe):
    def __init__(
        self, journal: Journal, conditions: events.Conditions, line: DriverLine, steps: TrainingStepProbe
    ) -> None:
        super().__init__(check_journal.fail)
        self._journal, self._conditions, self._line, self._steps = journal, conditions, line, steps
        self._last: dict[str, int] = {}  # by site, the steps that had finished when it last ran
        self._has_begun = False  # the script has been led where it would not have gone

    def install(self) -> None:
        conditions = self._conditions
        if sites := sorted({*conditions.watched, *conditions.results}):
            setattr(builtins, _HOOK, self)
            self.keep(Handle(lambda: delattr(builtins, _HOOK)))
            # Rewritten code is cached by the names of the passes.
            source_rewriting.add_pass(f"saves{xxh3_64_hexdigest(repr(sites).encode())}", _Rewriter(sites).rewrite)
        if conditions.signal:
            self.keep(position.listen(forward=self._forward))
        if conditions.signal or conditions.results:
            self.wrap(sys, "exit", self._exit)
            sys.addaudithook(self._audit)

    def compared(self, site: str, name: str, left: Any, right: Any) -> Any:
        result, finished = _OPERATORS[name](left, right), self._steps.finished
        is_first, self._last[site] = self._last.get(site, 0) != finished, finished
        if is_first and site in self._conditions.watched:
            self._record(site, left, right, result)
        if is_first and site in self._conditions.results and self._conditions.is_due(finished):
            self._has_begun = True
            return self._conditions.results[site]
        return result

    def looking(self, function: Any) -> Any:
        if not self._steps.finished:
            self._journal.once(events.Looked())
        return function

    def tested(self, result: Any) -> Any:
        if not self._steps.finished:
            self._journal.once(events.Looked(exists=result is True))
        return result

    @shielded
    def _record(self, site: str, left: Any, right: Any, result: Any) -> None:
        if not isinstance(result, torch.Tensor) or result.numel() == 1:
            self._journal.write(events.Compared(site, (_number(left), _number(right)), bool(result)))

    @shielded
    def _forward(self, *_: Any) -> None:
        """A real signal mostly comes during a step, too."""
        number = self._conditions.signal
        is_due = not self._has_begun and self._conditions.is_due(self._steps.finished) and torch.is_grad_enabled()
        if is_due and callable(signal.getsignal(number)):
            self._has_begun = True
            signal.raise_signal(number)

    def _exit(self, original: Callable[..., NoReturn], *status: Any) -> NoReturn:
        """A rank that fails ends the others, which may still be saving."""
        original(*(() if self._has_begun else status))

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        """After such a save, a script often asks its scheduler to requeue the job. That must not happen in a check."""
        if self._has_begun and (event in _STARTS_A_PROGRAM or (event in _SENDS_A_SIGNAL and not _ends_a_worker())):
            if threading.current_thread() is threading.main_thread():
                self._line.wait_for_writers()
            rank.end(check_events.Stopped("steps"))


def _ends_a_worker() -> bool:
    return (user_code.calling_frame().f_globals.get("__name__") or "").startswith("multiprocessing.")


def _number(value: Any) -> int | float | None:
    if getattr(value, "shape", None) in ((), (1,)):
        value = value.item()
    return value if type(value) is float or (type(value) is int and value.bit_length() < 64) else None


class _Rewriter(ast.NodeTransformer):
    def __init__(self, sites: list[str]) -> None:
        self._sites = sites

    def rewrite(self, tree: ast.Module, text: str) -> ast.Module:
        self._lines = ["", *text.split("\n")]
        return self.visit(tree)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        if (site := self._site(node)) not in self._sites:
            return node
        facts = map(ast.Constant, (site, type(node.ops[0]).__name__))
        return rewriting.hooked("compared", node, *facts, node.left, node.comparators[0], owner=_HOOK)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if hasattr(node, "lineno") and self._site(node) in self._sites:
            if getattr(node.func, "attr", getattr(node.func, "id", None)) in events.PATH_TESTS:
                return rewriting.hooked("tested", node, node, owner=_HOOK)
            node.func = rewriting.hooked("looking", node.func, owner=_HOOK)
        return node

    def _site(self, node: ast.expr) -> str:
        return events.expression_site(node, self._lines[node.lineno])
