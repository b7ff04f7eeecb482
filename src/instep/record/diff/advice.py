"""What to do about a difference. The catalogue's advice serves for the rest."""

from instep.record.diff.divergence import cause
from instep.record.diff.matching import EventDifference

_OF_WHAT_LEAVES = (
    "find what writes this tensor besides the optimizer, such as an average of the weights or a conversion"
)
_BY_KIND = {
    "batch": "give both runs the same files in the same order, and the same sampler, transforms and number of workers",
    "loss": "compare how the two runs compute the loss from the model's output, and the targets that they use",
    "gradient": "compare what acts on gradients: hooks, clipping, loss scaling, the reduction, and backward's kernels",
    "backward": "compare what acts on gradients after this module: hooks, custom functions, and backward's kernels",
    "setting": "give both runs the same optimizer arguments and learning rate schedule",
    "weights": "use the same optimizer and implementation (`foreach`, `fused`), and load the same state into it",
    "state": "use the same optimizer and implementation (`foreach`, `fused`), and load the same state into it",
    "initial": "seed before building the model, with instep.seed(0), or load the same checkpoint in both runs",
    "final": "find what changes the weights after the last optimizer step that was recorded",
    "leaf": "compare how the two runs initialise and update it: the seed, the learning rate and the gradients",
    "saved": _OF_WHAT_LEAVES,
    "converted": _OF_WHAT_LEAVES,
}


def fix(difference: EventDifference) -> str | None:
    kind, why = difference.event.site.kind, cause(difference)
    if why in ("control flow", "generator"):
        return None
    if kind == "saved" and not difference.is_novel:
        return "check which object is saved under which name, and in which file"
    if why == "constants":
        return "find the option, configuration or Python code that gives this call its numbers"
    if kind in ("module", "output") and why == "operation":
        return "compare the module's code, options and buffers, and then the versions and settings listed"
    return _BY_KIND.get(kind)
