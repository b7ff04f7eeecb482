"""Under `make_exact`, one process is compared with the ranks by accumulating all their micro-batches."""

from collections.abc import Callable
from typing import Any

from instep.check.scaling import events
from instep.check.scaling.probes.context import ScalingProbe
from instep.exact import trainers

_PER_RANK = ("limit_train_batches", "val_check_interval")  # of Lightning; as integers, they count micro-batches


class ExactTrainerProbe(ScalingProbe):
    def install(self) -> None:
        self._accumulations = iter(self.config.exact_accumulations)
        self.wrap(trainers, "make_exact", self._make_exact)

    def _make_exact(self, make_exact: Callable[..., Any], trainer: Any, **options: Any) -> Any:
        result = make_exact(trainer, **options)
        is_lightning = hasattr(trainer, "accumulate_grad_batches")
        owner, name = (
            (trainer, "accumulate_grad_batches") if is_lightning else (trainer.args, "gradient_accumulation_steps")
        )
        own = getattr(owner, name)
        if self.config.role == "record":
            self.journal.write(events.Feature("exact-trainer", None, str(own)))
        elif self.config.reference and (recorded := next(self._accumulations, None)):
            total = recorded * self.recorded.world  # the script may have divided a total by the ranks itself
            setattr(owner, name, total)
            for limit in _PER_RANK if is_lightning else ():
                if type(value := getattr(trainer, limit)) is int:
                    setattr(trainer, limit, value * total // own)
        return result
