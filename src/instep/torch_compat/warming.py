"""What torch imports only when training begins, and a warm parent had better import once."""

import importlib

_MODULES = ("torch._dynamo", "torch.distributed.nn")


def import_what_training_needs() -> None:
    for name in _MODULES:
        importlib.import_module(name)
