"""Records the state at the start of each step, and what the step trained on."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from instep.check import events as check_events
from instep.check.launch import rank
from instep.check.probes import contents, position, timeline
from instep.check.probes import journal as check_journal
from instep.check.resume import events
from instep.check.resume.probes import variables
from instep.check.resume.probes.driver_line import DriverLine
from instep.check.resume.probes.generator_states import GeneratorStateProbe
from instep.check.resume.probes.pieces import PieceProbe
from instep.check.shorten import hooks as script_hooks
from instep.instrument import steps
from instep.instrument.journal import Journal, shielded
from instep.instrument.probe import Handle, Probe
from instep.torch_compat import ddp, modes

_MOST_ROWS = 256  # of a forward pass
_MOST_FORWARDS = 64  # of a step; a recurrent model that the script unrolls has many


class TrainingStepProbe(Probe):
    def __init__(self, journal: Journal, config: events.Config, directory: Path, line: DriverLine) -> None:
        super().__init__(check_journal.fail)
        self.finished = 0  # steps that followed a backward pass; `get_state_dict` makes one that does not
        self._journal, self._config, self._directory, self._line = journal, config, directory, line
        self._pieces = PieceProbe(self.forget_state)
        self._generators = GeneratorStateProbe(config.put_back, directory)
        self._state: events.State | None = None
        self._was_evaluating = False
        self._inputs: list[int] = []
        self._rows: list[list[int]] = []
        self._draws: dict[str, int] | None = None  # None until the step's first backward pass

    def install(self) -> None:
        for probe in (self._pieces, self._generators):
            probe.install()
            self.keep(probe)
        self.keep(position.listen(forward=self._forward, backward=self._backward), steps.listen(after=self._step))
        self.keep(Handle(ddp.keep_first_buckets()))

    def forget_state(self) -> None:
        """A forward pass that came before something was loaded was only a trial."""
        if self._draws is None:
            self._state = None

    @shielded
    def _forward(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not torch.is_grad_enabled() or not timeline.is_model(module):
            return
        if self._was_evaluating and module.training:
            self.forget_state()
        with modes.without_overrides(), torch.no_grad():
            if self._state is None:
                self._state, self._inputs, self._rows = self._read_state(module), [], []
                self._was_evaluating = not module.training
            if len(self._inputs) < _MOST_FORWARDS:
                tensors = contents.tensors((args, kwargs))
                self._inputs.append(contents.digest_of(tensors))
                self._rows.append(contents.rows_of(tensors, _MOST_ROWS))

    @shielded
    def _backward(self) -> None:
        if self._state is None:
            with modes.without_overrides(), torch.no_grad():
                self._state, self._inputs, self._rows = self._read_state(None), [], []
        if self._draws is None:
            self._draws = dict(self._generators.counts)

    @shielded
    def _step(self, optimizer: Optimizer) -> None:
        if is_step := self._state is not None and self._draws is not None:
            self._journal.write(events.TrainingStep(self._state, self._inputs, self._rows, self._draws))
            self._state = self._draws = None
            self.finished += 1
        if self.finished:
            with modes.without_overrides():
                self._journal.write(self._pieces.settings_of(optimizer))
                if self._config.keeps_end:
                    self._journal.write(events.StateAfterStep(self._pieces.read(variables.Search(None))))
        if is_step:
            self._line.wait_after_step(self.finished)
            if self.finished >= self._config.steps:
                rank.end(check_events.Stopped("steps"))

    def _read_state(self, model: nn.Module | None) -> events.State:
        found, put_back = variables.Search(model), self._config.put_back
        values = events.VALUES_FILE.format(position.rank())
        if put_back.values_from and not self.finished:
            found.put_back(Path(put_back.values_from, values), put_back.names)
        if self._config.keeps_values_at == self.finished:
            found.keep(self._directory / values)
        loops = [events.LoopPosition(*each) for each in script_hooks.installed().loops.running.values()]
        return events.State(self._pieces.read(found), found.variables(), loops)
