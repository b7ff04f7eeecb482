"""Records forward passes, backward passes and optimizer steps, with digests of what went in and came out."""

import weakref
from itertools import count
from typing import Any

import torch
from torch import nn

from instep.check import events
from instep.check.probes import contents, journal, position
from instep.instrument import steps
from instep.instrument.exchanges import ExchangeProbe
from instep.instrument.probe import Probe
from instep.instrument.tensors import dense_parts
from instep.instrument.topology_probe import TopologyProbe
from instep.torch_compat import modes

_MOST_ROWS = 256  # the largest batch that a check runs
_MOST_FORWARDS = 5000  # a loop that generates tokens would otherwise fill the record


def is_model(module: nn.Module) -> bool:
    """Losses and transforms are modules too."""
    return next(module.parameters(), None) is not None


def _is_evaluating(model: nn.Module) -> bool:
    return not (torch.is_grad_enabled() and model.training)


class ForwardCounter(Probe):
    """Counts the calls of models, for another probe."""

    def __init__(self) -> None:
        super().__init__()
        self.passes = 0
        self.evaluations = 0  # those without gradients or in eval mode

    def install(self) -> None:
        self.keep(position.listen(forward=self._forward))

    @journal.shielded
    def _forward(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if is_model(module):
            self.passes += 1
            self.evaluations += _is_evaluating(module)


class TimelineProbe(Probe):
    def __init__(self) -> None:
        super().__init__()
        self._forwards = 0
        self._awaits_output = False
        self._described: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._optimizers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._optimizer_numbers = count()
        self._topology = TopologyProbe(journal.write, journal.fail)
        self._exchanges = ExchangeProbe(journal.write, journal.fail)

    def install(self) -> None:
        self.keep_installed(self._topology, self._exchanges)
        self.keep(
            position.listen(forward=self._forward, after_forward=self._after_forward, backward=self._backward),
            steps.listen(after=self._step),
        )

    @journal.shielded
    def _forward(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._awaits_output = False
        if not is_model(module):
            return
        evaluating = _is_evaluating(module)
        self._forwards += 1
        with modes.without_overrides():
            if module not in self._described:
                self._described.add(module)
                journal.write(_parts(module))
                with modes.without_modes():
                    self._topology.add_model(module)
            if self._forwards <= _MOST_FORWARDS:
                self._awaits_output = evaluating
                # Written now, so that the draws of this pass come after it.
                journal.write(_call(contents.tensors((args, kwargs)), evaluating))

    @journal.shielded
    def _after_forward(self, module: nn.Module, output: Any) -> None:
        if self._awaits_output:
            with modes.without_overrides():
                outputs = contents.tensors(output)
                journal.write(events.Output(contents.rows_of(outputs, _MOST_ROWS) or [contents.digest_of(outputs)]))

    @journal.shielded
    def _backward(self) -> None:
        with modes.without_overrides():
            parts = [part for loss in contents.tensors(position.process.losses) for part in dense_parts(loss)]
            is_nan = any(bool(part.isnan().any()) for part in parts)
            value = sum(float(part.detach().real.sum()) for part in parts)
            is_scalar = any(part.numel() == 1 for part in parts)
            digest = contents.digest_of(position.process.losses)
            journal.write(events.Backward(position.place(), digest, is_nan, value, is_scalar))

    @journal.shielded
    def _step(self, optimizer: torch.optim.Optimizer) -> None:
        self._exchanges.remove()
        if is_first := optimizer not in self._optimizers:
            self._optimizers[optimizer] = next(self._optimizer_numbers)
        with modes.without_overrides():
            # A parameter without a gradient has had no effect, whatever it holds.
            held = [each for group in optimizer.param_groups for each in group["params"]]
            trained = [each for each in held if each.grad is not None]
            # Sorted, since scripts group their parameters with sets.
            gradients = sorted(contents.digest_of(each.grad) for each in trained)
            weights = sorted(contents.digest_of(each) for each in (trained if steps.engine is None else held))
            # Under tensor parallelism a bias gets the same gradient on all ranks, whatever their data.
            grads = [each.grad for each in trained if is_first and each.ndim > 1]
            nonzero = [contents.digest_of(each) for each in grads if any(part.any() for part in dense_parts(each))]
        digests = contents.digest_of(gradients), contents.digest_of(weights)
        journal.write(events.Stepped(position.place(), self._optimizers[optimizer], *digests, nonzero))


def _parts(model: nn.Module) -> events.Parts:
    shapes = {tuple(each.shape) for each in model.parameters() if not nn.parameter.is_lazy(each)}
    depths = {len(each) for each in model.modules() if isinstance(each, nn.ModuleList | nn.ModuleDict | nn.Sequential)}
    return events.Parts([*shapes], [*depths], contents.digest_of(list(model.parameters())))


def _call(inputs: list[torch.Tensor], evaluating: bool) -> events.Forward:
    shapes = [each.shape for each in inputs if each.ndim and not each.is_nested]
    place, caller, *_ = *position.stack(1 + evaluating), None, None
    return events.Forward(
        place=place,
        evaluating=evaluating,
        sizes=sorted({shape[0] for shape in shapes}),
        rows=contents.rows_of(inputs, _MOST_ROWS),
        inputs=contents.digest_of(inputs),
        positions=shapes[0][:2].numel() if shapes else 0,
        caller=caller,
        rich=evaluating and contents.is_rich(contents.first_rows(inputs)),
    )
