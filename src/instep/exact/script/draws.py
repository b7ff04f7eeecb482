"""What some of the script's statements would draw from the global generators, and how its loops end.

A resumed script does not run the code after its save, and a state cannot hold what has yet to happen. So it is read.
"""

import ast
import copy
import math
import os
import sys
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from types import FrameType, SimpleNamespace
from typing import Any, Literal, NamedTuple, ParamSpec, TypeVar

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, random_split

from instep.exact.script import source
from instep.exact.script.data_flow import Places, Scope, SourceDataFlow, Value, scope_of
from instep.exact.script.places import VariablePath
from instep.library import control_flow, generator_state, seeds
from instep.library.control_flow import LoopStatement, Stack
from instep.library.generators import is_scripts_class
from instep.library.rng_state import RngState

P = ParamSpec("P")
T = TypeVar("T")
Lines = dict[str, str]  # by the generator's name, the file and line of a draw

_ALL = "random", "numpy", "torch"
_TORCH_DRAWS = (
    *(torch.rand, torch.rand_like, torch.randn, torch.randn_like, torch.randint, torch.randint_like, torch.randperm),
    *(torch.normal, torch.bernoulli, torch.multinomial, torch.poisson, random_split),
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Embedding, nn.LSTM, nn.GRU, nn.MultiheadAttention),
    *(each for name, each in vars(nn.init).items() if name.endswith(("normal_", "uniform_", "orthogonal_"))),
)
_TENSOR_DRAWS = frozenset(["bernoulli_", "exponential_", "normal_", "random_", "uniform_"])
_PURE = ast.BinOp, ast.BoolOp, ast.Compare, ast.UnaryOp, ast.Constant
_PLAIN = int, float, bool, str, type(None)


class DrawEvent(NamedTuple):
    generator: str
    kind: Literal["draw", "seed", "workers"]  # a DataLoader draws a seed for its workers, even if it has none
    line: str


class Draws(SourceDataFlow):
    """Follows statements that are about to run, so the script's present values decide the branches that they can."""

    def __init__(self) -> None:
        super().__init__()
        self.events: list[DrawEvent] = []  # up to a loop over one of the run's loaders
        self.results: dict[VariablePath, DrawEvent] = {}  # stand for the values that are drawn
        self.may_leave = self.has_stopped = False

    def known(self, node: ast.expr, scope: Scope, given: dict[str, int] | None = None) -> Any:
        """The value of arithmetic on plain numbers. Raises LookupError for anything else."""
        if isinstance(node, ast.Name) and given and node.id in given:
            return given[node.id]
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
            if (
                isinstance(node, ast.Attribute)
                and node.attr == "step"
                and _is_own(run := self.found(node.value, scope), "Exact")
            ):
                return run.step
            if type(value := self.found(node, scope)) in _PLAIN:
                return value
        elif isinstance(node, ast.Call) and len(node.args) == 1 and self.found(node.func, scope) is len:
            if _is_own(sized := self.found(node.args[0], scope), "Loader"):
                with suppress(TypeError):
                    return len(sized)
        elif isinstance(node, _PURE):
            folded = copy.copy(node)
            for name, part in ast.iter_fields(node):
                parts = part if isinstance(part, list) else [part]
                parts = [
                    ast.Constant(self.known(each, scope, given)) if isinstance(each, ast.expr) else each
                    for each in parts
                ]
                setattr(folded, name, parts if isinstance(part, list) else parts[0])
            with suppress(ArithmeticError, TypeError, ValueError):
                return eval(compile(ast.fix_missing_locations(ast.Expression(folded)), "<constants>", "eval"), {})
        raise LookupError(node)

    def decide(self, test: ast.expr, scope: Scope) -> bool | None:
        if isinstance(test, ast.BoolOp):  # one known operand may be enough
            answers, deciding = [self.decide(each, scope) for each in test.values], isinstance(test.op, ast.Or)
            return deciding if deciding in answers else None if None in answers else not deciding
        with suppress(LookupError):
            return bool(self.known(test, scope))
        return None

    def is_skipped(self, statement: ast.stmt, scope: Scope) -> bool:
        if isinstance(statement, ast.Raise) or (scope.number is None and isinstance(statement, ast.Break)):
            self.may_leave = True
        calls = [each.context_expr for each in statement.items] if isinstance(statement, ast.With) else []
        found = [self.found(each.func, scope) for each in calls if isinstance(each, ast.Call)]
        restores = any(each is torch.random.fork_rng or each is vars(RngState)["capture"] for each in found)
        return restores or super().is_skipped(statement, scope)

    def on_loop(self, items: Value, node: ast.expr, scope: Scope) -> None:
        for each in (place.value for place in items.places):
            self.has_stopped |= _is_own(each, "Loader") or _is_own(each, "Step")
            if issubclass(type(each), DataLoader) and each.generator is None:
                self._note(["torch"], "workers", node, scope)

    def on_call(self, function: Value, node: ast.Call, scope: Scope) -> Value:
        found, method = function.found, getattr(node.func, "attr", "")
        self.may_leave |= any(found is each for each in (sys.exit, os._exit, os.kill))
        if function.receiver and _is_own(function.receiver.found, "Exact"):
            self.has_stopped |= method in ("loader", "backward")
            if method == "map":  # it seeds them all, by the number of such calls
                self._note(_ALL, "draw", node, scope)
        elif found is iter or found is list:
            for each in node.args:
                self.on_loop(self._value(each, scope), each, scope)
        elif found is DataLoader and not any(each.arg == "generator" for each in node.keywords):
            self._note(["torch"], "workers", node, scope)
        elif seeded := _seeded_by(found):
            self._note(seeded, "seed", node, scope)
        elif (name := _drawn_by(found, method)) and not any(each.arg == "generator" for each in node.keywords):
            self._note([name], "draw", node, scope)
            result = VariablePath.of(None, "draw")
            self.results |= {} if self.has_stopped else {result: self.events[-1]}
            return Value(frozenset([result]))
        return Value()

    def _note(self, generators: Any, kind: Any, node: ast.expr, scope: Scope) -> None:
        if not self.has_stopped:
            self.events += [DrawEvent(each, kind, f"{scope.code.co_filename}:{node.lineno}") for each in generators]

    def found(self, node: ast.expr, scope: Scope) -> Any:
        is_path = all(
            isinstance(each, ast.Name | ast.Attribute | ast.Subscript | ast.Constant | ast.Load)
            for each in ast.walk(node)
        )
        return self._value(node, scope).found if is_path else Value().found


def _or_else(nothing: T) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Reading an odd script must not cost it a checkpoint."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        def read(*args: P.args, **kwargs: P.kwargs) -> T:
            with suppress(Exception):
                return function(*args, **kwargs)
            return nothing

        return read

    return decorate


@dataclass
class AfterSave:
    """The rest of the iteration in which the script saves."""

    shifts: Lines = field(default_factory=dict)  # draws from a generator that the next iteration uses unseeded
    feeds: Lines = field(default_factory=dict)  # draws on which the next loss may depend
    goes_on: bool = False  # whether another iteration of a `for` statement is sure to follow, if there is one


@_or_else(AfterSave())
def after_save(loop: LoopStatement) -> AfterSave:
    frames, flow = control_flow.frames()[len(loop.callers) :], Draws()
    if not (node := source.loop_node(loop, frames[0])):
        return AfterSave()
    for frame in reversed(frames[1:]):
        flow.run(frame, source.between(source.body(frame), frame.f_lineno, math.inf))
    flow.run(frames[0], rest := list(source.between(node.body, frames[0].f_lineno, math.inf)))
    around = list(source.around(node.body, frames[0].f_lineno))
    blocks = [block for each in around for block in source.blocks(each)]
    returns = any(isinstance(each, ast.Return) for statement in rest for each in ast.walk(statement))
    leaves = any(isinstance(each, source.EXITS) for block in blocks for each in block)
    is_return = any(isinstance(each, ast.Return) for each in around)
    goes_on = isinstance(node, ast.For) and not (flow.may_leave or returns or leaves or is_return)
    skipped, results = _moved(flow.events), flow.results
    if not skipped:
        return AfterSave(goes_on=goes_on)
    flow.events, flow.results, flow.has_stopped = [], {}, False
    flow.run(frames[0], node.body)
    feeds = {event.generator: event.line for place, event in results.items() if place in flow.reaches_loss}
    shifts = {}
    for name, line in skipped.items():
        kinds = [each.kind for each in flow.events if each.generator == name]
        first = next((kind for kind in kinds if kind != "workers"), None)
        if first == "draw" or not (kinds or name in feeds):  # or a library draws, which the resume will see
            shifts[name] = line
    return AfterSave(shifts, feeds, goes_on)


@_or_else(Lines())
def before_loop(start: Stack, loop: LoopStatement) -> Lines:
    """While the loop runs: the draws on the way to it from that place."""
    frames, flow, on_the_way = control_flow.frames()[: len(loop.callers) + 1], Draws(), False
    node = source.loop_node(loop, frames[-1])
    for depth, frame in enumerate(frames if node else ()):
        code, offset = start[depth] if depth < len(start) and not on_the_way else (None, 0)
        if (code, offset) != (frame.f_code, frame.f_lasti):
            first = next((line for at, end, line in frame.f_code.co_lines() if at <= offset < end), 0)
            last = node.lineno if node and frame is frames[-1] else frame.f_lineno
            statements = source.between(source.body(frame), (first or 0) if code is frame.f_code else 0, last)
            for statement in statements:
                flow.has_stopped = False
                flow.run(frame, [statement])
            on_the_way = True
    return _moved(flow.events)


class Top(NamedTuple):
    """The generators that the top of an epoch uses."""

    seeded: frozenset[str] = frozenset()
    # Those that it may draw from only by what earlier epochs left in a variable, and so perhaps in one epoch alone.
    by_history: frozenset[str] = frozenset()
    on_first_use: tuple[tuple[str, VariablePath], ...] = ()  # and with a variable whose assignment there ends that


class _Conditions(Draws):
    """Takes every branch, and notes which places decide whether each draw, call, assignment and `break` happens."""

    def __init__(self) -> None:
        super().__init__()
        self.draws: list[tuple[str, Places]] = []
        self.calls: list[Places] = []  # that are not followed, and so may draw
        self.writes: dict[Hashable, list[Places]] = defaultdict(list)
        self.breaks: Places = frozenset()
        self.marker = VariablePath.of(None, "marker")

    def read(self, frame: FrameType, statements: Iterable[ast.stmt]) -> None:
        for statement in statements:
            self.has_stopped = False
            self.run(frame, [statement])

    def mark_written(self) -> None:
        """From here on, what has been assigned so far depends on `marker`."""
        self._written = dict.fromkeys(self._written, Value(frozenset([self.marker])))

    def mark(self, target: ast.expr, frame: FrameType) -> None:
        super()._assign(target, Value(frozenset([self.marker])), scope_of(frame))

    def decide(self, test: ast.expr, scope: Scope) -> bool | None:
        return None

    def is_skipped(self, statement: ast.stmt, scope: Scope) -> bool:
        if isinstance(statement, ast.Break) and scope.number is None:
            self.breaks |= self._control
        return super().is_skipped(statement, scope)

    def on_call(self, function: Value, node: ast.Call, scope: Scope) -> Value:
        known = len(self.events)
        result = super().on_call(function, node, scope)
        self.draws += [(each.generator, self._control) for each in self.events[known:] if each.kind != "seed"]
        self.calls += [self._control] * (len(self.events) == known)
        return result

    def _assign(self, target: ast.expr | None, value: Value, scope: Scope) -> None:
        before = dict(self._written)
        super()._assign(target, value, scope)
        for key in [key for key, each in self._written.items() if each is not before.get(key)]:
            self.writes[key].append(self._control)


@_or_else(Top())
def at_top(loop: LoopStatement) -> Top:
    """While the loop runs: of the statements from the start of its body to here."""
    first, *inner = control_flow.frames()[len(loop.callers) :]
    node, top, whole = source.loop_node(loop, first), _Conditions(), _Conditions()
    if isinstance(node, ast.For):
        top.mark(node.target, first)
    for frame, block in [(first, node.body if node else []), *((each, source.body(each)) for each in inner)]:
        top.read(frame, source.between(block, 0, frame.f_lineno))
        whole.read(frame, block)
    # A resumed loop begins at another epoch, which a condition may compare with the present one.
    begins = node.iter.args[:-1] if isinstance(node, ast.For) and isinstance(node.iter, ast.Call) else []
    changing = {*whole.writes, *_names(begins), *(key[0] for key in whole.writes if isinstance(key, tuple))}

    def changes(control: Places) -> bool:
        return any(not changing.isdisjoint([each.identity, each.label, id(each.value)]) for each in control)

    def is_setting(place: VariablePath) -> bool:
        holder = type(place.holder.value) if isinstance(place.holder, VariablePath) else dict
        return type(place.value) in _PLAIN and (
            holder in (dict, Namespace, SimpleNamespace) or is_scripts_class(holder)
        )

    always = {name for name, control in top.draws if not control}
    by_history = {name for name, control in top.draws if changes(control) or not all(map(is_setting, control))}
    by_history.update(_ALL if any(map(changes, top.calls)) else ())
    on_first_use = [
        (name, place)
        for name, control in top.draws
        for place in (control if name not in always and top.marker not in control else ())
        if (writes := whole.writes.get(place.identity))
        and all(any(each.identity == place.identity for each in conditions) for conditions in writes)
    ]
    seeded = frozenset(each.generator for each in top.events if each.kind == "seed")
    return Top(seeded, frozenset(by_history - always), tuple(on_first_use))


@_or_else(False)
def may_count(loop: LoopStatement) -> bool:
    """While a loop over steps runs: whether a `break` in it depends on something that is set just before it."""
    frame = control_flow.frames()[len(loop.callers)]
    if not (node := source.loop_node(loop, frame)):
        return False
    before = [each for statement in _before(node, frame) for each in ast.walk(statement)]
    targets = [each for each in before if isinstance(getattr(each, "ctx", None), ast.Store)]
    targets += [each.value.func for each in before if isinstance(each, ast.Expr) and isinstance(each.value, ast.Call)]
    tests = [each.test for each in ast.walk(node) if isinstance(each, ast.If) and isinstance(each.body[-1], ast.Break)]
    flow = _Conditions()  # which also finds a counter that functions of the script's reset and test
    flow.read(frame, _before(node, frame))
    flow.mark_written()
    flow.read(frame, node.body)
    return flow.marker in flow.breaks or not _names(targets).isdisjoint(_names(tests))


def _before(loop: source.Loop, frame: FrameType) -> list[ast.stmt]:
    """What runs before it each time: in the loop around it, or else in its function."""
    outer = [each for each in source.around(source.body(frame), loop.lineno) if isinstance(each, source.Loop)][:-1]
    return list(source.between(outer[-1].body if outer else source.body(frame), 0, loop.lineno))


def _names(nodes: Sequence[ast.AST]) -> set[str]:
    return {each.id for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name)}


@_or_else(False)
def counts_to(steps: int, loop: LoopStatement) -> bool:
    """While a loop over steps runs: whether it would end itself after that many, and not ask for another."""
    frame = control_flow.frames()[len(loop.callers)]
    node, flow, scope = source.loop_node(loop, frame), Draws(), scope_of(frame)
    for call in _calls(node.iter) if isinstance(node, ast.For) else ():
        with suppress(LookupError):
            if _stops_after(steps, call, node, frame, flow, scope):
                return True
    return node is not None and any(_counter_stops_after(steps, each, node, frame, flow) for each in node.body)


def _counter_stops_after(steps: int, statement: ast.stmt, loop: source.Loop, frame: FrameType, flow: Draws) -> bool:
    """Whether this is `n += 1`, for a variable that starts anew before the loop and ends it after that many steps."""
    match statement:
        case ast.AugAssign(ast.Name(name), ast.Add() | ast.Sub() as operator, ast.Constant(int(amount))):
            change = amount if isinstance(operator, ast.Add) else -amount
        case _:
            return False
    starts = [each for each in _before(loop, frame) if _stores(each, name)]
    skips = any(isinstance(each, ast.Continue) for each in ast.walk(loop))
    if skips or _stores(loop, name) > 1 or not (starts and isinstance(start := starts[-1], ast.Assign)):
        return False
    with suppress(LookupError):
        first: Any = flow.known(start.value, scope := scope_of(frame)) if name not in _names([start.value]) else None
        for test in _breaks_after(loop, frame) if type(first) is int else ():
            last = first + change * (steps - (test.lineno < statement.lineno))
            with suppress(LookupError):
                if flow.known(test, scope, {name: last}) and not flow.known(test, scope, {name: last - change}):
                    return True
    return False


def _stores(node: ast.AST, name: str) -> int:
    return sum(
        isinstance(each, ast.Name) and each.id == name and type(each.ctx) is ast.Store for each in ast.walk(node)
    )


def _breaks_after(loop: source.Loop, frame: FrameType) -> list[ast.expr]:
    """The conditions under which the loop ends in the rest of this iteration."""
    tests = [each.test for each in loop.body if isinstance(each, ast.If) and isinstance(each.body[-1], ast.Break)]
    return [each for each in tests if each.lineno > frame.f_lineno]


def _stops_after(steps: int, call: ast.Call, loop: Any, frame: FrameType, flow: Draws, scope: Scope) -> bool:
    function, first = flow.found(call.func, scope), call.args[0]
    if getattr(function, "__name__", None) == "islice" and len(call.args) == 2:
        return flow.known(call.args[1], scope) == steps
    if function is zip and isinstance(first, ast.Call) and flow.found(first.func, scope) is range:
        return len(range(*(flow.known(each, scope) for each in first.args))) == steps
    if function is not enumerate or not isinstance(loop.target, ast.Tuple):
        return False
    starts = [flow.known(each, scope) for each in (*call.args[1:], *(each.value for each in call.keywords))]
    index, last = getattr(loop.target.elts[0], "id", ""), sum(starts) + steps - 1
    trained = _breaks_after(loop, frame)
    return any(
        flow.known(each, scope, {index: last}) and not flow.known(each, scope, {index: last - 1}) for each in trained
    )


def _calls(node: ast.expr) -> Iterator[ast.Call]:
    return (each for each in ast.walk(node) if isinstance(each, ast.Call) and each.args)


def _moved(events: list[DrawEvent]) -> Lines:
    """A generator that the script seeds there is left to it."""
    seeded = {each.generator for each in events if each.kind == "seed"}
    return {each.generator: each.line for each in reversed(events) if each.generator not in seeded}


def _seeded_by(function: Any) -> tuple[str, ...]:
    if function is seeds.seed:
        return _ALL
    if function is torch.manual_seed or function is torch.set_rng_state:
        return ("torch",)
    if function is np.random.seed or function is np.random.set_state:
        return ("numpy",)
    return (
        ("random",) if _owner(function) is generator_state.GLOBAL_PYTHON and function.__name__.startswith("se") else ()
    )


def _drawn_by(function: Any, method: str) -> str:
    if method in _TENSOR_DRAWS or any(function is each for each in _TORCH_DRAWS):
        return "torch"
    if (owner := _owner(function)) is None or function.__name__.startswith("get"):
        return "" if owner is None or function.__name__ != "getrandbits" else "random"
    return "random" if owner is generator_state.GLOBAL_PYTHON else "numpy" * (owner is generator_state.global_numpy())


def _owner(function: Any) -> Any:
    return function.__self__ if type(function) in (type(len), type(RngState.capture)) else None


def _is_own(value: object, name: str) -> bool:
    """Those classes import this."""
    return any(each.__name__ == name and each.__module__.startswith("instep.exact.") for each in type(value).__mro__)
