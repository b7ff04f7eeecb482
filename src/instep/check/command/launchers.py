"""Takes over where a launcher would start its ranks. It has read its flags and its config file by then.

`accelerate launch`, `trl`, `fabric run` and others end in torchrun's `launch_agent`, or in the `deepspeed` program.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import wrapt

from instep.check.command import programs, requests
from instep.check.command.requests import Launcher, Program
from instep.instrument import user_code
from instep.torch_compat import patch

_ONE_RANK = {
    **dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK", "CROSS_RANK"), "0"),
    **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_SIZE", "CROSS_SIZE"), "1"),
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "29500",
}
_LOCAL_RANK = "${local_rank}"  # torchrun's placeholder in an argument


def install(folder: Path, step: Program, starts_own_ranks: Callable[[], None]) -> None:
    """`step` is this process, which may turn out to be a launcher."""
    start = partial(_start, folder, step.name.removeprefix("-m "))

    def launch_agent(original: Callable[..., Any], config: Any, entrypoint: Any, args: list[Any], **rest: Any) -> Any:
        if getattr(entrypoint, "__name__", "") == "run_script_path":  # torchrun --run-path
            entrypoint = sys.executable
        if callable(entrypoint):
            starts_own_ranks()
            return original(config, entrypoint, args, **rest)
        words = [str(word).replace(_LOCAL_RANK, "0") for word in (entrypoint, *args)]
        start(words, config.nproc_per_node * config.max_nodes, config.max_nodes)
        return {}

    def torchrun(module: ModuleType) -> None:
        patch.wrap(module, "launch_agent", launch_agent)

    def deepspeed(module: ModuleType) -> None:
        def main(original: Callable[..., None], args: list[str] | None = None) -> NoReturn:
            start(*_deepspeeds_job(module, module.parse_args(args)))
            sys.exit()

        patch.wrap(module, "main", main)

    wrapt.register_post_import_hook(torchrun, "torch.distributed.launcher.api")
    wrapt.register_post_import_hook(deepspeed, "deepspeed.launcher.runner")


def _start(folder: Path, name: str, words: Sequence[str], processes: int, nodes: int) -> None:
    """A program that does not train, or that is no Python script, is run as the only rank."""
    variables = os.environ | _ONE_RANK | {programs.LAUNCHER: json.dumps([name, processes, nodes])}
    if words[0] == sys.executable:
        rest = words[1 + (words[1] == "-u") :]
        module = rest[0] == "-m"
        step = Program(
            began=time.time_ns(),
            program=rest[module],
            module=module,
            arguments=tuple(rest[module + 1 :]),
            environment=dict(os.environ),
            folder=os.getcwd(),
            launcher=Launcher(name, processes, nodes),
        )
        if not requests.ask(folder, "launches for a script" if user_code.user_place() else "launches", step):
            return
        variables[requests.STEP] = f"{step.began} 0"
    if status := subprocess.run(words, env=variables).returncode:
        sys.exit(status)


def _deepspeeds_job(runner: ModuleType, options: Any) -> tuple[list[str], int, int]:
    """What the runner would start, had it reached its hosts by ssh and found their GPUs."""
    hosts = runner.fetch_hostfile(options.hostfile) or {}
    chosen = options.include.split("@") if options.include else list(hosts)
    nodes = options.num_nodes if options.num_nodes > 0 else len(chosen) or 1
    slots = [len(each.split(",")) if ":" in each else hosts.get(each, 0) for each in chosen][:nodes]
    processes = options.num_gpus * nodes if options.num_gpus > 0 else 0 if options.exclude else sum(slots)
    if len(chosen) == 1 and ":" in options.include:
        os.environ["CUDA_VISIBLE_DEVICES"] = options.include.partition(":")[2]
    if nodes > 1:
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getcwd(), os.environ.get("PYTHONPATH")]))
        for path in (Path(each, runner.DEEPSPEED_ENVIRONMENT_NAME) for each in runner.DEEPSPEED_ENVIRONMENT_PATHS):
            programs.export(path.read_text().splitlines() if path.is_file() else [])
    os.environ.update(LOCAL_SIZE="1", CROSS_RANK="0", CROSS_SIZE="1")
    python = [] if options.no_python else [sys.executable, *["-m"] * options.module]
    local_rank = [] if options.no_local_rank else ["--local_rank=0"]
    return [*python, options.user_script, *local_rank, *options.user_args], processes, nodes
