"""The environment variables with which the processes of a launch start."""

import os
from collections.abc import Mapping, Sequence

from instep.check.launch.fork_servers import ONE_THREAD
from instep.check.sandbox.box import free_port
from instep.instrument import user_code
from instep.instrument.environment import injecting

_DROPPED = {
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "TORCHELASTIC_USE_AGENT_STORE"),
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
    MV2_COMM_WORLD_LOCAL_SIZE
""".split()  # noqa: SIM905
_ONE_NODE = {"SLURM_NODEID": "0"} | dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES", "SLURM_STEP_NUM_NODES"), "1")


def for_ranks(world_size: int, packages: Sequence[str]) -> list[dict[str, str]]:
    """What torchrun would give each rank."""
    common = _common(packages)
    common |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(world_size))
    common |= dict.fromkeys(("GROUP_RANK", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"), "0")
    common |= {"GROUP_WORLD_SIZE": "1", "ROLE_NAME": "default", "TORCHELASTIC_RUN_ID": "instep"}
    common |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    own = ("RANK", "LOCAL_RANK", "ROLE_RANK")
    return [_as_rank(common, rank, world_size) | dict.fromkeys(own, str(rank)) for rank in range(world_size)]


def for_one_process(packages: Sequence[str]) -> dict[str, str]:
    """What a script that is started by hand has."""
    variables = _as_rank(_common(packages), 0, 1)
    if "SLURM_NTASKS" in variables:  # in a job with any other name, Lightning leaves it to `srun` to start the ranks
        variables["SLURM_JOB_NAME"] = "interactive"
    return variables


def _common(packages: Sequence[str]) -> dict[str, str]:
    common = {name: value for name, value in os.environ.items() if name not in _DROPPED}
    common |= ONE_THREAD | injecting(
        "instep.check.sandbox.inside", "instep.check.launch.attach", "instep.guard.in_rank.attach"
    )
    common[user_code.PACKAGES_VARIABLE] = ",".join([common.get(user_code.PACKAGES_VARIABLE, ""), *packages])
    return common


def _as_rank(variables: Mapping[str, str], rank: int, world_size: int) -> dict[str, str]:
    """A cluster's variables are rewritten and not dropped, since a script may read them without asking first."""
    own = _ONE_NODE | dict.fromkeys(_RANK, str(rank)) | dict.fromkeys(_WORLD_SIZE, str(world_size))
    return {name: own.get(name, value) for name, value in variables.items()}
