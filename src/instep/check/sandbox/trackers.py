"""Experiment trackers stay off and nothing is published, also when the network is allowed."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import wrapt

from instep.check.sandbox.plan import SandboxPlan
from instep.torch_compat import patch

_OFF = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "COMET_START_ONLINE": "0",
    "COMET_DISABLE_AUTO_LOGGING": "1",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "DO_NOT_TRACK": "1",
}
_HUB_WRITERS = ["create_repo", "create_commit", "upload_file", "upload_folder", "delete_repo"]


def library_environment(network: bool) -> dict[str, str]:
    """The variables that libraries read as they are imported, for a parent that imports them before it forks."""
    # Asked in the default way whether it exists, CUDA starts, and no fork could then use it.
    forkable = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    # Unless it knows that it is offline, the hub asks for each cached file again and again.
    return _OFF | forkable | ({} if network else {"HF_HUB_OFFLINE": "1"})


def environment(plan: SandboxPlan) -> dict[str, str]:
    return library_environment(plan.network) | {"MLFLOW_TRACKING_URI": _local_runs(plan)}


def install(plan: SandboxPlan) -> None:
    """Arguments in the script override the environment, so they are overridden in turn."""

    def mlflow(module: ModuleType) -> None:
        patch.wrap(module, "set_tracking_uri", lambda original, uri: original(_local_runs(plan)))
        patch.wrap(
            module.MlflowClient, "__init__", lambda original, client, *_, **__: original(client, _local_runs(plan))
        )

    hooks = {
        "wandb": _forcing("init", mode="disabled"),
        "swanlab": _forcing("init", mode="disabled"),
        "neptune": _forcing("init_run", mode="debug"),
        "comet_ml": _forcing("start", online=False),
        "mlflow": mlflow,
        "huggingface_hub.hf_api": _hub,
    }
    for name, hook in hooks.items():
        wrapt.register_post_import_hook(_tolerant(hook), name)


def _local_runs(plan: SandboxPlan) -> str:
    return Path(plan.temporary, "mlruns").as_uri()


def _tolerant(hook: Callable[[ModuleType], None]) -> Callable[[ModuleType], None]:
    def run(module: ModuleType) -> None:
        # A folder of logs named `wandb` imports as an empty package.
        with contextlib.suppress(AttributeError):
            hook(module)

    return run


def _forcing(function: str, **forced: Any) -> Callable[[ModuleType], None]:
    def hook(module: ModuleType) -> None:
        patch.wrap(module, function, lambda original, *args, **kwargs: original(*args, **kwargs | forced))

    return hook


def _hub(module: ModuleType) -> None:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise PermissionError("instep check never writes to the Hugging Face Hub: check the script without pushing")

    for name in _HUB_WRITERS:
        for owner in module.HfApi, module:
            patch.wrap(owner, name, refuse)
