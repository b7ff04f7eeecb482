"""Calls one side of a comparison, as it is or under observation, and leaves no trace of the call."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from instep.compare.float64_copies import Float64Copies
from instep.compare.state_snapshot import StateSnapshot
from instep.instrument import dropout, models, operations, sketches, user_code
from instep.instrument.float64 import WIDER, Float64
from instep.instrument.tensors import array_of
from instep.library import nested
from instep.library.rng_state import RngState
from instep.report.places import Place
from instep.torch_compat import dynamo, modes, modules, patch, sharding

_SAMPLES = 512  # distinct values of each result, by which the other side's results are matched with it


class TracedResult(NamedTuple):
    name: str
    module: str
    place: Place | None
    inputs: list[int]
    sample: np.ndarray


@dataclass
class CallResult:
    outputs: dict[str, Any] = field(default_factory=dict)  # by path, with tensors as arrays
    dtypes: list[torch.dtype] = field(default_factory=list)
    input_gradients: dict[str, np.ndarray] = field(default_factory=dict)
    gradients: dict[int, np.ndarray] = field(default_factory=dict)  # by the id of the parameter
    computed: list[TracedResult] = field(default_factory=list)
    makers: dict[str, int | None] = field(default_factory=dict)  # of each output
    narrow: bool = False  # something in a float64 call was rounded to fewer bits


class ComparedCallable:
    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any, gradients: bool) -> None:
        self._function, self._inputs, self._gradients = function, (args, kwargs), gradients
        self.snapshot = StateSnapshot()
        self._copies = Float64Copies([])
        self._running: list[nn.Module] = []
        self._registry = models.ModelRegistry()

    @property
    def parameters(self) -> dict[int, torch.Tensor]:
        return {key: each for key, each in self.snapshot.read.items() if each.requires_grad and each.is_leaf}

    def name_of(self, held: nn.Module | torch.Tensor) -> str | None:
        return self._registry.name_of(held)

    def call(self, observed: bool = True, float64: bool = False, no_dropout: bool = False) -> CallResult:
        """An observed call must come first: it learns what there is to put back. Modes may change a call's bits."""
        outcome = CallResult()
        with ExitStack() as stack:
            stack.callback(self.snapshot.restore)
            stack.callback(RngState.capture().restore)
            leaves: dict[str, torch.Tensor] = {}
            args, kwargs = nested.map_leaves(partial(self._copy, float64, leaves), self._inputs, nested.object_children)
            for owner in (self._function, getattr(self._function, "__self__", None)):
                self._save_attributes(owner)
            with ExitStack() as modes:
                if self._gradients:
                    modes.enter_context(torch.enable_grad())
                tracer = self._observe(modes, outcome, float64, no_dropout) if observed else None
                walked = nested.walk(self._function(*args, **kwargs), nested.object_children, max_depth=None)
                results = {nested.subscripts(path): leaf for path, leaf in walked}
                tensors = {path: each for path, each in results.items() if isinstance(each, torch.Tensor)}
                if self._gradients:
                    self._differentiate(tensors, leaves, outcome)
            outcome.outputs = {path: _value(each) for path, each in results.items()}
            outcome.dtypes = [each.dtype for each in tensors.values()]
            outcome.makers = {path: tracer.maker_of(each) for path, each in tensors.items()} if tracer else {}
        return outcome

    def _copy(self, float64: bool, leaves: dict[str, torch.Tensor], path: nested.Path, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            return leaf.astype(np.float64) if float64 and leaf.dtype.kind == "f" else leaf.copy()
        if not isinstance(leaf, torch.Tensor):
            return leaf
        own = leaf.detach().to(WIDER.get(leaf.dtype, leaf.dtype) if float64 else leaf.dtype, copy=True)
        self.snapshot.mark_as_made([own])
        if not leaf.requires_grad and not (self._gradients and leaf.is_floating_point()):
            return own
        leaves["input" + nested.subscripts(path[1:])] = own.requires_grad_()
        with torch.enable_grad():
            self.snapshot.mark_as_made([own := own.clone()])  # which the call may then change in place
        return own

    def _save_attributes(self, owner: Any) -> None:
        if isinstance(owner, nn.Module) and id(owner) not in self.snapshot.modules:
            if any(map(nn.parameter.is_lazy, owner.parameters())):
                raise ValueError("a lazy module would be changed by its first call: call it once before comparing")
            self._registry.add_model(owner)
        self.snapshot.save_attributes(owner)

    def _observe(
        self, modes: ExitStack, outcome: CallResult, float64: bool, no_dropout: bool
    ) -> operations.OperationTracer:
        def enter(module: nn.Module, args: Any) -> None:
            if id(module) not in self.snapshot.modules and not modules.is_replica(module):
                self._save_attributes(module)
            self._running.append(module)

        def leave(module: nn.Module, args: Any, output: Any) -> None:
            self._running.pop()

        def see(result: operations.Operation) -> None:
            module = (self.name_of(self._running[-1]) or type(self._running[-1]).__name__) if self._running else ""
            array = np.zeros(0) if result.tensor is None else array_of(result.tensor)
            sample = sketches.sample(array, _SAMPLES)
            outcome.computed.append(TracedResult(result.name, module, _place(), result.inputs, sample))

        self._running.clear()
        modes.enter_context(register_module_forward_pre_hook(enter))
        modes.enter_context(register_module_forward_hook(leave))
        modes.callback(patch.wrap(nn.DataParallel, "parallel_apply", _apply_sequentially))
        if dynamo.is_imported():
            modes.enter_context(torch.compiler.set_stance("force_eager"))
        if float64:
            self._copies = Float64Copies(self.snapshot.read.values())
            self.snapshot.mark_as_made(self._copies.all)
            modes.callback(setattr, self, "_copies", Float64Copies([]))
            modes.enter_context(self._copies.in_place())
            modes.enter_context(_default_dtype(torch.float64))
            modes.enter_context(Float64(lambda: setattr(outcome, "narrow", True)))
        modes.enter_context(self.snapshot)
        if no_dropout:
            modes.enter_context(_NoDropout())
        return modes.enter_context(operations.OperationTracer(see))

    def _differentiate(
        self, results: dict[str, torch.Tensor], leaves: dict[str, torch.Tensor], outcome: CallResult
    ) -> None:
        """Of a random mix of the outputs: their plain sum has no gradient after a softmax or a normalisation."""
        outputs = [results[path] for path in sorted(results) if results[path].requires_grad]
        mixes = [
            _mix(each, sorted(results).index(path)) for path in sorted(results) if (each := results[path]).requires_grad
        ]
        parameters = self.parameters
        wanted = [*leaves.values(), *map(self._copies.of, parameters.values())]
        if outputs and wanted:
            found = torch.autograd.grad(outputs, wanted, mixes, retain_graph=True, allow_unused=True)
            for key, gradient in zip([*leaves, *parameters], found, strict=True):
                if gradient is not None:
                    (outcome.input_gradients if key in leaves else outcome.gradients)[key] = _value(gradient)  # type: ignore[index]


class _NoDropout(modes.DispatchMode):
    """Keeps everything, and keeps the scale, so that two rates of dropout still differ."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kept = dropout.without_mask(op.overloadpacket.__name__, args, keep_scale=True)
        return op(*args, **(kwargs or {})) if kept is None else kept


def _apply_sequentially(
    original: Callable[..., list[Any]], wrapper: nn.DataParallel, replicas: Any, inputs: Any, kwargs: Any
) -> Any:
    """Modes belong to a thread, and a single replica runs in its caller's."""
    calls = zip(replicas, inputs, kwargs, wrapper.device_ids, strict=False)
    return [nn.parallel.parallel_apply([one], [args], [options], [device])[0] for one, args, options, device in calls]


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def _mix(output: torch.Tensor, seed: int) -> torch.Tensor:
    """Exact in every precision."""
    weights = np.random.Generator(np.random.PCG64(seed)).integers(-64, 65, tuple(output.shape)) / 32
    with modes.without_modes():
        return torch.as_tensor(weights).to(output.device, output.dtype)


def _place() -> Place | None:
    """The user's innermost line, unless that is the call of `compare` itself."""
    for frame in user_code.frames():
        if frame.f_code is ComparedCallable.call.__code__:
            return None
        if user_code.is_user_file(frame.f_code.co_filename) or frame.f_code.co_filename.startswith("<"):
            return user_code.place_of(frame)
    return None


def _value(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        whole = leaf.full_tensor() if sharding.is_dtensor(leaf) else leaf  # type: ignore[attr-defined]
        return np.array(array_of(whole))
    return np.array(leaf) if isinstance(leaf, np.ndarray | np.number | float | complex) else leaf
