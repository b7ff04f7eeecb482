"""Stands in for the checkpoint of a model that was scaled down, and tells it from one that the script saved."""

import copy
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from xxhash import xxh32_intdigest

from instep.check.scale_down.building import Builder, buildable_classes

Shapes = Mapping[str, tuple[int, ...]]


def weight_files(folder: Path, *stems: str) -> list[Path]:
    return [path for stem in stems for suffix in ("safetensors", "bin") for path in folder.glob(f"{stem}*.{suffix}")]


def fit(files: Iterable[Path], shapes: Shapes) -> bool:
    """Whether these files were saved from a model with these shapes. Only their headers are read."""
    from transformers.modeling_utils import load_state_dict

    saved = {name: each for path in files for name, each in load_state_dict(str(path), map_location="meta").items()}
    common = saved.keys() & shapes.keys()
    return bool(common) and all(tuple(saved[name].shape) == shapes[name] for name in common)


def seed_of(source: str, fingerprint: str) -> int:
    """Two checkpoints get different weights. A folder without any may be a temporary one, with a new name each time."""
    is_checkpoint = not os.path.isdir(source) or weight_files(Path(source), "")
    return xxh32_intdigest(os.fsencode(fingerprint + (Path(source).name if is_checkpoint else "")))


def stand_in(
    builder: Builder, model_class: Any, config: Any, saved: Mapping[str, Any], seed: int
) -> dict[str, torch.Tensor]:
    """The weights that the checkpoint would give. What it lacks, such as a new head, is left to the script's seed.

    `saved` is the checkpoint's own config.json.
    """
    import transformers

    architecture = (saved.get("architectures") or [model_class.__name__])[0]
    classes = list(buildable_classes(model_class, config))
    if architecture == model_class.__name__:
        classes.insert(0, model_class)
    built = next(each for each in classes if builder.skeleton(each, config) is not None)
    weights = builder.weights(built, config, seed)
    backbone = f"{built.base_model_prefix}."
    if not any(name.startswith(backbone) for name in weights):
        return weights
    as_saved = copy.deepcopy(config)
    with suppress(AttributeError):
        as_saved.num_labels = len(saved.get("id2label") or ()) or saved.get("num_labels", 2)
    saved_class = built if architecture == built.__name__ else getattr(transformers, architecture, None)
    if saved_class is None or (skeleton := builder.skeleton(saved_class, as_saved)) is None:
        return weights
    shapes = {name: each.shape for name, each in skeleton.state_dict().items()}
    return {name: each for name, each in weights.items() if name.startswith(backbone) or shapes.get(name) == each.shape}
