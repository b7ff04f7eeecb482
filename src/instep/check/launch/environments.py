"""The environment variables with which the processes of a launch start."""

import math
import os
import re
from collections.abc import Mapping, Sequence

from instep.check.launch.fork_servers import ONE_THREAD
from instep.check.sandbox.box import free_port
from instep.instrument import user_code
from instep.instrument.environment import injecting

_DROPPED = {
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "TORCHELASTIC_USE_AGENT_STORE"),
    "TORCHELASTIC_RUN_ID",
    "NCCL_COMM_ID",  # an address on the cluster's network
}
# Under Slurm or MPI, these describe the job in which the check runs, and not the check's own ranks.
_RANK = """
    SLURM_PROCID SLURM_LOCALID OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_LOCAL_RANK OMPI_COMM_WORLD_NODE_RANK PMI_RANK
    PMIX_RANK MPI_LOCALRANKID MV2_COMM_WORLD_RANK MV2_COMM_WORLD_LOCAL_RANK
""".split()  # noqa: SIM905
_WORLD_SIZE = """
    SLURM_NTASKS SLURM_NPROCS SLURM_NTASKS_PER_NODE SLURM_TASKS_PER_NODE SLURM_STEP_NUM_TASKS SLURM_STEP_TASKS_PER_NODE
    OMPI_COMM_WORLD_SIZE OMPI_COMM_WORLD_LOCAL_SIZE PMI_SIZE MPI_LOCALNRANKS MV2_COMM_WORLD_SIZE
    MV2_COMM_WORLD_LOCAL_SIZE SLURM_GPUS_ON_NODE SLURM_GPUS_PER_NODE LOCAL_SIZE
""".split()  # noqa: SIM905
_ONE_NODE = {
    **dict.fromkeys(("SLURM_NODEID", "NODE_RANK", "CROSS_RANK"), "0"),
    **dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES", "SLURM_STEP_NUM_NODES", "CROSS_SIZE"), "1"),
    **dict.fromkeys(("SLURM_NODELIST", "SLURM_JOB_NODELIST", "SLURM_STEP_NODELIST"), "localhost"),
}
# Accelerate's `parallelism_config`, whose sizes must multiply to the world size. The first get ranks first.
_DIMENSIONS = [f"PARALLELISM_CONFIG_{name}_SIZE" for name in ("TP", "CP", "SP", "DP_SHARD", "DP_REPLICATE")]
_LOCAL_RANK = re.compile(r"(--local[-_]rank=)\d+")  # as `deepspeed` and `torch.distributed.launch` pass it


def for_ranks(world_size: int, packages: Sequence[str], given: Mapping[str, str] = os.environ) -> list[dict[str, str]]:
    """What torchrun would give each rank."""
    common = _common(packages, given)
    common |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(world_size))
    common |= dict.fromkeys(("GROUP_RANK", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"), "0")
    common |= {"GROUP_WORLD_SIZE": "1", "ROLE_NAME": "default", "TORCHELASTIC_RUN_ID": "instep"}
    common |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    own = ("RANK", "LOCAL_RANK", "ROLE_RANK")
    return [_as_rank(common, rank, world_size) | dict.fromkeys(own, str(rank)) for rank in range(world_size)]


def for_one_process(packages: Sequence[str], given: Mapping[str, str] = os.environ) -> dict[str, str]:
    """What a script that is started by hand has."""
    variables = _as_rank(_common(packages, given), 0, 1)
    if "SLURM_NTASKS" in variables:  # in a job with any other name, Lightning leaves it to `srun` to start the ranks
        variables["SLURM_JOB_NAME"] = "interactive"
    return variables


def arguments_for(local_rank: int, arguments: Sequence[str]) -> list[str]:
    return [f"{found[1]}{local_rank}" if (found := _LOCAL_RANK.fullmatch(word)) else word for word in arguments]


def _common(packages: Sequence[str], given: Mapping[str, str]) -> dict[str, str]:
    common = {name: value for name, value in given.items() if name not in _DROPPED}
    common |= ONE_THREAD | injecting(
        "instep.check.sandbox.inside", "instep.check.launch.attach", "instep.guard.in_rank.attach", variables=given
    )
    common[user_code.PACKAGES_VARIABLE] = ",".join([common.get(user_code.PACKAGES_VARIABLE, ""), *packages])
    return common


def _as_rank(variables: Mapping[str, str], rank: int, world_size: int) -> dict[str, str]:
    """A cluster's variables are rewritten and not dropped, since a script may read them without asking first."""
    own = _ONE_NODE | dict.fromkeys(_RANK, str(rank)) | dict.fromkeys(_WORLD_SIZE, str(world_size))
    own |= parallelism(variables, world_size)
    return {name: own.get(name, value) for name, value in variables.items()}


def parallelism(variables: Mapping[str, str], world_size: int) -> dict[str, str]:
    """Accelerate's sizes for so many ranks. Each dimension that the job uses is kept, for as long as ranks are left."""
    asked = {name: int(variables[name]) for name in _DIMENSIONS if variables.get(name, "").isdigit()}
    if math.prod(asked.values()) in (1, world_size):
        return {}
    sizes, left = dict.fromkeys(asked, 1), world_size
    for name, size in asked.items():
        sizes[name] = next((factor for factor in range(2, size + 1) if not (size % factor or left % factor)), 1)
        left //= sizes[name]
    shard, replicate = _DIMENSIONS[-2:]
    rest = replicate if asked.get(shard, 1) == 1 < asked.get(replicate, 1) else shard
    sizes[rest] = sizes.get(rest, 1) * left
    return {name: str(size) for name, size in sizes.items()}
