"""Gives a model that was scaled down random weights in place of a saved PEFT adapter's, which would not fit it."""

import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import wrapt

from instep.check.scale_down import checkpoints
from instep.check.scale_down.building import Builder
from instep.instrument.probe import Handle, Probe
from instep.torch_compat import patch

_PREFIX = "base_model.model."  # of the names in an adapter's file, and in a PeftModel
_SCALE = 0.02  # of the weights, as Transformers initializes them; LoRA's zeros would be those of a fresh adapter


class AdapterProbe(Probe):
    def __init__(self, builder: Builder, is_scaled: Callable[[Any], bool], say: Callable[[str], None]) -> None:
        super().__init__()
        self._builder, self._is_scaled, self._say = builder, is_scaled, say

    def install(self) -> None:
        self.wrap(
            sys.modules["transformers.modeling_utils"].PreTrainedModel, "load_adapter", self._load_in_transformers
        )
        wrapt.register_post_import_hook(self._patch_peft, "peft.peft_model")

    def _patch_peft(self, module: ModuleType) -> None:
        if self.is_installed:
            self.wrap(module.PeftModel, "load_adapter", self._load_in_peft)

    def _load_in_peft(
        self, original: Callable[..., Any], model: Any, model_id: Any, adapter_name: str, *args: Any, **kwargs: Any
    ) -> Any:
        def read(read_saved: Callable[..., Any], *given: Any, **options: Any) -> Any:
            folder = Path(model_id, options.get("subfolder") or "")
            return self._stand_in(model, adapter_name, folder) or read_saved(*given, **options)

        if not self._is_scaled(model):
            return original(model, model_id, adapter_name, *args, **kwargs)
        with Handle(patch.wrap(sys.modules["peft.peft_model"], "load_peft_weights", read)):
            return original(model, model_id, adapter_name, *args, **kwargs)

    def _load_in_transformers(
        self,
        original: Callable[..., Any],
        model: Any,
        peft_model_id: Any = None,
        adapter_name: str | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Transformers adds the adapter's layers and loads their weights in one call, so here it is done in two."""
        if not self._is_scaled(model) or peft_model_id is None or args or kwargs.get("adapter_state_dict"):
            return original(model, peft_model_id, adapter_name, *args, **kwargs)
        import peft

        name, options = adapter_name or "default", kwargs.get("adapter_kwargs") or {}
        if name not in getattr(model, "peft_config", ()):
            config = kwargs.get("peft_config") or peft.PeftConfig.from_pretrained(peft_model_id, **options)
            config.inference_mode = not kwargs.get("is_trainable")
            model.add_adapter(config, name)
        folder = Path(peft_model_id, options.get("subfolder") or "")
        weights = self._stand_in(model, name, folder) or peft.load_peft_weights(str(folder), device="cpu")
        peft.set_peft_model_state_dict(model, {key.removeprefix(_PREFIX): each for key, each in weights.items()}, name)
        if model.peft_config[name].inference_mode:
            model.eval().requires_grad_(False)
        return None

    def _stand_in(self, model: Any, name: str, folder: Path) -> dict[str, torch.Tensor] | None:
        """None for an adapter that the script saved from the model as it is now."""
        import peft

        # Under ZeRO-3 a parameter is empty, and knows its shape by another name.
        shapes = {key: getattr(each, "ds_shape", each.shape) for key, each in model.state_dict(keep_vars=True).items()}
        skeleton = {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
        saved = peft.get_peft_model_state_dict(model, skeleton, name, save_embedding_layers=False)
        wanted = {key: tuple(each.shape) for key, each in saved.items()}
        in_file = {_PREFIX + key.removeprefix(_PREFIX): shape for key, shape in wanted.items()}
        if checkpoints.fit(checkpoints.weight_files(folder, "adapter_model"), in_file):
            return None
        self._say("the saved adapter's weights were replaced by random ones")
        return self._builder.noise(wanted, _SCALE)
