"""Records the tensors that the job saves: an average of the weights, or a running statistic, may show nowhere else."""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any

import torch
import wrapt
from torch import nn

from instep.probes.record.reading import DEEPEST, Reading
from instep.probes.record.recorder import Recorder, shielded, user_frame
from instep.torch_internals import dynamo, patch

_MOST_NAMES = 1 << 14  # keys may be the ids of samples


class Saves:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._names: set[str] = set()

    def install(self) -> None:
        save = self._watched(torch.save, "obj")
        for owner in (torch, torch.serialization):  # it is pickled by its name in the second
            patch.replace(owner, "save", save)
        wrapt.register_post_import_hook(self._watch_safetensors, "safetensors.torch")

    def _watch_safetensors(self, module: Any) -> None:
        patch.replace(module, "save_file", self._watched(module.save_file, "tensors"))

    def _watched(self, original: Callable[..., Any], keyword: str) -> Callable[..., Any]:
        @dynamo.pass_through
        @functools.wraps(original)
        def save(*args: Any, **kwargs: Any) -> Any:
            if not dynamo.is_tracing() and self.recorder.on:
                self._record(args[0] if args else kwargs.get(keyword))
            try:
                return original(*args, **kwargs)
            except BaseException as error:
                patch.hide_own_frames(error)
                raise

        return save

    @shielded
    def _record(self, content: Any) -> None:
        if not self.recorder.watching():
            return
        frame = user_frame(sys._getframe())
        for name, tensor in _named(content, ()):
            # Integers are counters or the state of generators, and a single number may be a duration.
            found = Reading(tensor) if tensor.is_floating_point() else None
            if found and found.first is not None:
                if len(self._names) < _MOST_NAMES:
                    self._names.add(name)
                name = name if name in self._names else "..."
                site = self.recorder.site("saved", name, frame, "other", found.first.numel() > 1)
                self.recorder.add_reading(site, found)


def _named(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield ascii(".".join(path))[1:-1] or "tensor", value
    elif len(path) < DEEPEST:
        for key, item in _items(value):
            yield from _named(item, (*path, str(key)))


def _items(value: Any) -> Iterator[tuple[object, Any]]:
    if isinstance(value, nn.Module):  # its state_dict would run hooks, and perhaps collectives
        return chain(value.named_parameters(), value.named_buffers())
    if isinstance(value, Mapping):
        return iter(value.items())
    return enumerate(value if isinstance(value, list | tuple) else ())
