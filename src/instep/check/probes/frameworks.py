"""Learns which frameworks run the training. That chooses the wording of a fix, and never a verdict."""

from instep.check import events
from instep.check.probes import journal, position
from instep.instrument import user_code
from instep.instrument.probe import Probe

# By the start of a module's name. The Trainer is built on Accelerate, so only the first that is running counts.
_LOOPS = {
    "trainer": ("transformers.trainer",),
    "lightning": ("lightning.pytorch.", "pytorch_lightning."),
    "accelerate": ("accelerate.accelerator",),
}


class FrameworkProbe(Probe):
    def install(self) -> None:
        self.keep(position.listen(backward=self._backward))

    @journal.shielded
    def _backward(self) -> None:
        if position.process.backwards:
            return
        running = [frame.f_globals.get("__name__") or "" for frame in user_code.frames()]
        names = [name for name, homes in _LOOPS.items() if any(each.startswith(homes) for each in running)][:1]
        names += ["deepspeed"] * any(each.startswith("deepspeed.") for each in running)
        if names:
            journal.write(events.Frameworks(tuple(names)))
