"""What starts ranks or compiles: mp.spawn, Lightning's `devices=`, and torch.compile."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import wrapt

from instep.check.fake_cuda import settings, substitutions
from instep.torch_compat import cuda_seams, patch

_LIGHTNING = {
    "lightning.pytorch.trainer.trainer": "Trainer",
    "pytorch_lightning.trainer.trainer": "Trainer",
    "lightning.fabric.fabric": "Fabric",
    "lightning_fabric.fabric": "Fabric",
}


def install() -> None:
    patch.wrap(torch, "compile", _compile)
    for owner in cuda_seams.spawn_module, torch.multiprocessing:
        patch.wrap(owner, "start_processes", _spawn)
    for module in _LIGHTNING:
        wrapt.register_post_import_hook(_patch_lightning, module)


def _compile(original: Callable[..., Any], model: Any = None, **options: Any) -> Any:
    """Still wraps the model, since scripts reach for `_orig_mod` and strip it from their checkpoints' keys."""
    substitutions.used("compile")
    torch.compiler.set_stance("force_eager")
    return original(model, backend="eager", disable=options.get("disable", False))


def _spawn(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    substitutions.used("spawn")
    return original(*args, **kwargs)


def _patch_lightning(module: ModuleType) -> None:
    def construct(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        asked, devices = kwargs.get("devices", "auto"), settings.current.devices
        # One device is left alone: it is how a script tests on rank 0 only.
        if kwargs.get("num_nodes", 1) != 1 or not (asked in ("auto", -1, devices) or _is_one_device(asked)):
            substitutions.used("lightning")
            kwargs.update(devices=devices, num_nodes=1)
        original(*args, **kwargs)

    patch.wrap(getattr(module, _LIGHTNING[module.__name__]), "__init__", construct)


def _is_one_device(asked: Any) -> bool:
    if isinstance(asked, str):
        return len(asked.strip(",").split(",")) == 1 if "," in asked else asked == "1"
    return asked == 1 if isinstance(asked, int) else len(asked) == 1
