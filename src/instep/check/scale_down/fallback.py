"""Chooses how far models are scaled down, so that a script is never blamed for a crash that this caused.

After a crash, one thing at a time is put back, and stays if the script then gets further. The last try puts back all.
"""

import math
from typing import Literal, get_args

from msgspec.structs import replace

from instep.check import events
from instep.check.launch.supervisor import Launch
from instep.check.scale_down.settings import MOST_PARAMETERS, Part, ScaleDownSettings
from instep.report import phrases

Remedy = Part | Literal["early", "all"]

_PARTS: tuple[Part, ...] = get_args(Part)
_REMEDIES: tuple[Remedy, ...] = ("early", *_PARTS, "all")  # the cheapest first
_ABOVE_WHEN_SHORT_OF_MEMORY = 10_000_000  # parameters; a smaller model is not what fills the memory


class ScaleDownChoice:
    def __init__(self, full_size: bool) -> None:
        self.settings = ScaleDownSettings(above=None if full_size else MOST_PARAMETERS)
        self._best = self.settings
        self._crashed: Launch | None = None  # with the best settings
        self._untried: list[Remedy] = []
        self._is_settled = False
        self._is_the_scripts_crash = False
        self._causes: list[str] = []

    def revise(self, launch: Launch) -> bool:
        """Whether the first launch should be tried again, with other settings."""
        if self._crashed:
            return self._judge_remedy(launch, self._crashed)
        if launch.ending == "no memory" and self.settings.above == MOST_PARAMETERS and _has_unscaled_model(launch):
            self.settings = replace(self.settings, above=_ABOVE_WHEN_SHORT_OF_MEMORY)
            return True
        if launch.ending == "crashed" and _models(launch) and not self._is_settled:
            return self._begin(launch)
        return False

    def doubt(self, launch: Launch) -> str | None:
        """Why the crash of this launch may not be the script's."""
        if launch.ending != "crashed" or self._is_the_scripts_crash or not _models(launch):
            return None
        return (
            f"the model was scaled down, which may be why {launch.problem}{launch.crash.place}; take widths and layer "
            "numbers from `model.config` and load weights with `from_pretrained`, or pass --full-size"
        )

    def remarks(self, launch: Launch) -> list[str]:
        said = (each.text for each in launch.run.everywhere(events.Remark) if each.topic in ("scaled down", "dropped"))
        texts = [*map(_described, _models(launch)), *dict.fromkeys(said), *self._causes]
        if any(each.slug == "mismatched-payload" for each in launch.guard.errors):
            texts.append("a buffer whose width is written as a number may mismatch only for this reason")
        return [f"scaled down: {'; '.join(texts)}; --full-size turns this off"] if _models(launch) else []

    def _begin(self, crashed: Launch) -> bool:
        self._best, self._crashed, self._untried = self.settings, crashed, list(_REMEDIES)
        return self._try_next(crashed)

    def _judge_remedy(self, launch: Launch, crashed: Launch) -> bool:
        is_whole = len(self.settings.kept) == len(_PARTS)
        is_as_written = is_whole and all(each.topic != "dropped" for each in launch.run.everywhere(events.Remark))
        if launch.shortage or launch.ending == "timed out" or _was_refused(launch):
            return self._try_next(crashed)
        # Unlike the other remedies, this one takes the model no closer to the real one, and may do harm.
        if self.settings.early and not self._best.early and _progress(launch) < _progress(crashed):
            return self._try_next(crashed)
        if launch.ending == "crashed" and launch.crash.frames == crashed.crash.frames:
            self._is_the_scripts_crash = is_as_written
            return self._try_next(crashed)
        if kept := [part for part in _PARTS if part in self.settings.kept - self._best.kept]:
            self._causes.append(f"it kept its {' and '.join(kept)}, since {crashed.problem}{crashed.crash.place}")
        self._crashed = None
        if launch.ending != "crashed":
            return False
        self._is_the_scripts_crash, self._is_settled = is_as_written, is_whole
        return not is_whole and self._begin(launch)

    def _try_next(self, crashed: Launch) -> bool:
        best, tried = self._best, self.settings
        while self._untried:
            remedy = self._untried.pop(0)
            if remedy == "early":
                self.settings = replace(best, early=best.early or tuple(_models(crashed)))
            else:
                self.settings = replace(best, kept=best.kept | {*(_PARTS if remedy == "all" else [remedy])})
            if self.settings not in (best, tried):
                return True
        self.settings, self._crashed, self._is_settled = best, None, True
        return True


def _models(launch: Launch) -> list[events.ScaledDown]:
    return list({each.fingerprint: each for each in launch.run.everywhere(events.ScaledDown)}.values())


def _progress(launch: Launch) -> float:
    return max(len(each.events) for each in launch.run.processes) if launch.ending == "crashed" else math.inf


def _has_unscaled_model(launch: Launch) -> bool:
    return any(each.parameters > _ABOVE_WHEN_SHORT_OF_MEMORY for each in launch.run.everywhere(events.LeftAtFullSize))


def _was_refused(launch: Launch) -> bool:
    return any(each.reason == "size" for each in launch.run.everywhere(events.Stopped))


def _described(model: events.ScaledDown) -> str:
    sizes = f"from {phrases.large_number(model.parameters)} to {phrases.large_number(model.scaled_parameters)}"
    changes = ", ".join(f"{name} {before:,} to {after:,}" for name, before, after in model.changes)
    return f"{model.model} {sizes} parameters" + (f" ({changes})" if changes else "")
