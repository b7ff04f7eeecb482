"""`LightningModule.log` inside micro-batches: the calls are recorded, and every rank logs one value for the step."""

import math
from collections import defaultdict
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from instep.exact.trainers.effects import Record
from instep.exact.trainers.job import Job
from instep.exact.trainers.patches import Patches

_COMBINE: dict[str, Callable[[list[float]], float]] = {"sum": sum, "max": max, "min": min}
_ABOUT_RANKS = ("sync_dist", "sync_dist_fn", "sync_dist_group", "rank_zero_only")


class Call(NamedTuple):
    hook: str
    name: str
    value: Tensor | None  # None for a metric, which the options name
    batch_size: float
    options: dict[str, Any]


class Logs:
    def __init__(self, job: Job, module: Any, package: str) -> None:
        self._job, self._module = job, module
        self._batch_size_of = import_module(f"{package}.utilities.data").extract_batch_size
        self.batch: Any = None  # the one that is running

    def install(self, patches: Patches, results: Any) -> None:
        patches.wrap(results, "log", self._log)

    def replay(self, results: Any, records: list[Record]) -> None:
        self.batch = None
        by_name = defaultdict(list)
        for record in records:
            for call in record.logs:
                by_name[call.hook, call.name].append(call)
        for calls in by_name.values():
            self.log(results, _combined(calls) if len(calls) > 1 else calls[0])

    def log(self, results: Any, call: Call) -> None:
        value = self._module.get_submodule(call.options["metric_attribute"]) if call.value is None else call.value
        results.log(call.hook, call.name, value, batch_size=call.batch_size, **call.options)

    def _log(self, log: Callable[..., None], hook: str, name: str, value: Any, **options: Any) -> None:
        options = {key: each for key, each in options.items() if key not in _ABOUT_RANKS}
        reduction = str(getattr(options["reduce_fx"], "__name__", options["reduce_fx"])).lower()
        if reduction in ("mean", "avg", *_COMBINE):  # Lightning refuses the others
            options["reduce_fx"] = reduction if reduction in _COMBINE else "mean"
        if not (record := self._job.effects.current):
            # Every rank has the whole value, so it counts as synchronized, and Lightning does not ask for that.
            return log(hook, name, value, sync_dist=True, **options)
        is_tensor, size = isinstance(value, Tensor), options.pop("batch_size")
        if size is None:
            needed = is_tensor and options["on_epoch"] and options["reduce_fx"] == "mean"
            size = self._batch_size_of(self.batch) if needed else 1
        size = size.item() if isinstance(size, Tensor) else size
        record.logs.append(Call(hook, name, value.detach().clone() if is_tensor else None, size, options))


def _combined(calls: list[Call]) -> Call:
    """As one call for the whole step, which adds to the epoch's value what they would have."""
    last, sizes = calls[-1], [call.batch_size for call in calls]
    if last.value is None:
        return last
    values = torch.stack([call.value.to(last.value.device) for call in calls]).tolist()  # type: ignore[union-attr]
    if combine := _COMBINE.get(last.options["reduce_fx"]):
        value = combine(values)
    else:
        value = sum(each * size for each, size in zip(values, sizes, strict=True)) / (sum(sizes) or math.nan)
    dtype = torch.promote_types(last.value.dtype, torch.float32)
    return last._replace(value=last.value.new_tensor(value, dtype=dtype), batch_size=sum(sizes))
