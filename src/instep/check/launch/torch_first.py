"""For a fresh Python, in which a framework may be what imports torch."""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType

import wrapt

# Hooks that are set with torch's would meet these half imported.
_FRAMEWORKS = {
    *("lightning", "pytorch_lightning", "lightning_fabric", "accelerate", "deepspeed"),
    *("transformers.modeling_utils", "transformers.trainer", "transformers.training_args"),
}


def after_importing_torch(hook: Callable[[ModuleType], None]) -> None:
    """`hook` runs once torch is imported, and before any framework has begun to be."""
    sys.meta_path.insert(0, _TorchFirst())
    wrapt.register_post_import_hook(hook, "torch")


class _TorchFirst:
    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in _FRAMEWORKS and "torch" not in sys.modules:
            importlib.import_module("torch")
