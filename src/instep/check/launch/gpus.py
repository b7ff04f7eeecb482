"""Whether `--device auto` takes this machine's GPUs. It is settled once, without starting CUDA, for all launches."""

import re
import shutil
import subprocess
from collections.abc import Mapping
from typing import NamedTuple

_FIELDS = "index,uuid,memory.used,memory.total,compute_mode,mig.mode.current"
_MOST_USED = 0.1  # of a GPU's memory. A desktop takes less, and a job that takes more might run out if we joined it.
_QUERY_SECONDS = 20  # a driver that is not persistent takes some to load
# What tells of the machine, or of fewer GPUs than the job has, and not of the script.
TROUBLE = re.compile(
    r"CUDA out of memory|CUDA error: out of memory|CUBLAS_STATUS_(ALLOC_FAILED|NOT_INITIALIZED)"
    r"|Cannot re-initialize CUDA|nccl(System|UnhandledCuda|Internal)Error|doesn't have NCCL built in"
    r"|busy or unavailable|no kernel image|NVIDIA driver on your system is too old"
    r"|CUDA (unknown error|driver (version is insufficient|initialization failed))"
)


class Choice(NamedTuple):
    takes_gpus: bool
    why_not: str = ""  # only where there are some


def choose(ranks: int, variables: Mapping[str, str]) -> Choice:
    if not shutil.which("nvidia-smi"):
        return Choice(False)
    command = ["nvidia-smi", f"--query-gpu={_FIELDS}", "--format=csv,noheader,nounits"]
    try:
        table = subprocess.run(command, capture_output=True, text=True, check=True, timeout=_QUERY_SECONDS).stdout
    except (OSError, subprocess.SubprocessError):
        return Choice(False)
    return judge(table, ranks, variables.get("CUDA_VISIBLE_DEVICES"))


def judge(table: str, ranks: int, visible: str | None) -> Choice:
    """Each rank must have a whole, idle GPU to itself, which several processes may open in turn."""
    rows = [row for line in table.splitlines() if len(row := [each.strip() for each in line.split(",")]) == 6]
    if visible is not None:
        names = [name for each in visible.split(",") if (name := each.strip())]
        if any(name.startswith("MIG-") for name in names):
            return Choice(False, "they are MIG instances, which NCCL cannot join")
        rows = [row for name in names for row in rows if name == row[0] or row[1].startswith(name)]
    if not rows:
        return Choice(False)
    if len(rows) < ranks:
        return Choice(False, "there are fewer GPUs than ranks")
    for index, _, used, total, mode, mig in rows[:ranks]:
        if mig == "Enabled":
            return Choice(False, f"GPU {index} is divided by MIG")
        if mode != "Default":
            return Choice(False, f"GPU {index} is in the compute mode {mode}")
        if not (used.isdigit() and total.isdigit()):
            return Choice(False, f"GPU {index} does not tell whether it is in use")
        if int(used) > _MOST_USED * int(total):
            return Choice(False, f"GPU {index} is in use")
    return Choice(True)
