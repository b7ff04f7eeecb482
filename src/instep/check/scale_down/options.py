"""Drops the options that only make a large model fit or run fast, and that need its real weights or a GPU's kernels."""

from collections.abc import Callable
from typing import Any

import torch

from instep.check.scale_down import sizes

Say = Callable[[str], None]

_NO_QUANTIZATION = "quantization was dropped"
_NO_FLASH_ATTENTION = "the default attention replaced FlashAttention"


def drop_from_config(config: Any, say: Say) -> None:
    for each in sizes.configs_in(config):
        if vars(each).pop("quantization_config", None):
            say(_NO_QUANTIZATION)
        if _is_flash_attention(each._attn_implementation):
            vars(each)["_attn_implementation_internal"] = None
            say(_NO_FLASH_ATTENTION)


def without_unsupported(arguments: dict[str, Any], say: Say) -> dict[str, Any]:
    """Of those of `from_pretrained`."""
    arguments = dict(arguments)
    if any([arguments.pop(name, None) for name in ("quantization_config", "load_in_4bit", "load_in_8bit")]):  # noqa: C419
        say(_NO_QUANTIZATION)
    if _is_flash_attention(arguments.get("attn_implementation")):
        del arguments["attn_implementation"]
        say(_NO_FLASH_ATTENTION)
    if _spreads(arguments.get("device_map")):
        arguments["device_map"] = {"": torch.cuda.current_device() if torch.cuda.is_available() else "cpu"}
        say("`device_map` put the whole model on one device")
    return arguments


def _is_flash_attention(implementation: object) -> bool:
    return "flash" in repr(implementation)


def _spreads(device_map: Any) -> bool:
    if isinstance(device_map, dict):
        return list(device_map) != [""]
    return device_map in ("auto", "balanced", "balanced_low_0", "sequential")
