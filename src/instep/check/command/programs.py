"""What a command gets in place of a cluster's programs. Nothing is submitted, and no other machine is reached.

Run as `python -IS programs.py DEVICES NAME ARGS...`, so it imports only the standard library.
"""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Collection, Sequence
from typing import NoReturn

LAUNCHER = "INSTEP_LAUNCHER"  # its name, and how many processes and nodes it was asked for
LAUNCHERS = ("srun", "sbatch", "mpirun", "mpiexec")
# These would do their work outside the sandbox.
REFUSED = ("ssh", "pdsh", "salloc", "qsub", "bsub", "docker", "podman", "kubectl")
ALWAYS = (*LAUNCHERS, *REFUSED, "scontrol", "scancel")
WHERE_MISSING = ("nvidia-smi", "module")

_SUBMITTED = "INSTEP_SUBMITTED"  # the batch scripts that are running, since one may submit itself again
_SLURM_LETTERS = {
    "N": "nodes",
    "n": "ntasks",
    "c": "cpus-per-task",
    "G": "gpus",
    "D": "chdir",
    "J": "job-name",
    "a": "array",
}
_SLURM_LETTERS_WITH_VALUES = "aAbBcCdDeFGiJLmMnNopqrStTwx"
_SLURM_SWITCHES = """
    label unbuffered exclusive overlap exact whole kill-on-bad-exit no-kill pty verbose quiet overcommit oversubscribe
    contiguous preserve-env no-allocate immediate requeue no-requeue parsable hold nice propagate use-min-nodes x11
    spread-job disable-status get-user-env container-mount-home container-writable container-readonly
    container-remap-root container-entrypoint no-container-mount-home no-container-remap-root no-container-entrypoint
""".split()  # noqa: SIM905
_MPI_VALUES = dict.fromkeys(("mca", "gmca", "env", "genv"), 2) | dict.fromkeys(
    "n np c N npernode ppn H host hosts hostfile machinefile f x map-by bind-to rank-by wdir prefix".split(),  # noqa: SIM905
    1,
)
_GPU = {"name": "instep simulated GPU", "memory.total": "81920", "memory.free": "81920", "compute_cap": "8.0"}


def slurm_options(words: Sequence[str], switches: Collection[str] = ()) -> tuple[dict[str, str], list[str]]:
    """The options by their long names, and the words that follow them."""
    options, rest = {}, list(words)
    while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            follows = not equals and name not in (*_SLURM_SWITCHES, *switches)
        else:
            name, value = _SLURM_LETTERS.get(word[1:2], word[1:2]), word[2:]
            follows = not value and word[1:2] in _SLURM_LETTERS_WITH_VALUES
        options[name] = rest.pop(0) if follows and rest else value
    return options, rest


def batch_variables(options: dict[str, str], devices: int) -> dict[str, str]:
    """What a batch script is given on its first node."""
    nodes = _number(options.get("nodes"), 1)
    tasks = _number(options.get("ntasks"), nodes * _number(options.get("ntasks-per-node"), 1))
    asked = options.get("gpus-per-node") or "".join(re.findall(r"gpu(?::[\w.-]+)?:(\d+)", options.get("gres", ""))[:1])
    gpus = _number(asked.rpartition(":")[2], _number(options.get("gpus", "").rpartition(":")[2], 0) // nodes or devices)
    cpus = _number(options.get("cpus-per-task"), 1)
    values: dict[tuple[str, ...], object] = {
        ("JOB_ID", "JOBID"): 1,
        ("JOB_NAME",): options.get("job-name", "instep"),
        ("NNODES", "JOB_NUM_NODES"): nodes,
        ("NTASKS", "NPROCS"): tasks,
        ("NTASKS_PER_NODE", "TASKS_PER_NODE"): max(tasks // nodes, 1),
        ("GPUS_ON_NODE", "GPUS_PER_NODE"): gpus,
        ("CPUS_PER_TASK", "CPUS_ON_NODE"): cpus,
        ("NODELIST", "JOB_NODELIST"): "localhost",
        ("PROCID", "LOCALID", "NODEID"): 0,
        ("SUBMIT_DIR",): os.getcwd(),
    }
    if "array" in options:
        values |= {("ARRAY_TASK_ID",): _number(options["array"], 0), ("ARRAY_JOB_ID",): 1}
    variables = {f"SLURM_{name}": str(value) for names, value in values.items() for name in names}
    return variables | {"SLURMD_NODENAME": "localhost"}


def _number(text: str | None, default: int) -> int:
    """The first one, as in the range `2-4`."""
    return int(found[0]) if (found := re.match(r"\d+", text or "")) else default


def export(assignments: Sequence[str]) -> None:
    """Those of the form NAME=VALUE."""
    os.environ.update(each.partition("=")[::2] for each in assignments if each.find("=") > 0)


def _take_surroundings(options: dict[str, str]) -> None:
    export(options.get("export", "").split(","))
    if "chdir" in options:
        os.chdir(options["chdir"])


def _sbatch(words: Sequence[str], devices: int) -> int:
    options, command = slurm_options(words, switches=["wait"])
    script = os.path.realpath(command[0]) if command else options.get("wrap", "-")
    if "wrap" in options:
        text, command = options["wrap"], ["sh", "-c", options["wrap"]]
    else:
        with open(command[0], errors="replace") if command else sys.stdin as file:
            text = file.read()
        shell = text.partition("\n")[0][2:].split() if text.startswith("#!") else ["bash"]
        command = [*shell, os.path.abspath(command[0]), *command[1:]] if command else [*shell, "-c", text]
    for line in reversed(re.findall(r"(?m)^#SBATCH\s+(.*)", text)):
        options = slurm_options(shlex.split(line, comments=True), switches=["wait"])[0] | options
    status, running = 0, json.loads(os.environ.get(_SUBMITTED, "[]"))
    if script not in running:
        os.environ.update(batch_variables(options, devices), **{_SUBMITTED: json.dumps([*running, script])})
        _take_surroundings(options)
        status = subprocess.run(command, stdout=sys.stderr).returncode
    print("1" if "parsable" in options else "Submitted batch job 1")
    return status


def _srun(words: Sequence[str], devices: int) -> NoReturn:
    options, command = slurm_options(words)
    job = {"nodes": "SLURM_NNODES", "ntasks-per-node": "SLURM_NTASKS_PER_NODE"}
    job |= {} if options.keys() & job.keys() else {"ntasks": "SLURM_NTASKS"}
    step = batch_variables({name: os.environ.get(each, "") for name, each in job.items()} | options, devices)
    os.environ.update(step | dict(os.environ), SLURM_PROCID="0", SLURM_LOCALID="0", SLURM_NODEID="0")
    os.environ.update(dict.fromkeys(("SLURM_STEP_NODELIST", "SLURM_LAUNCH_NODE_IPADDR"), "localhost"))
    _take_surroundings(options)
    _run_first_task("srun", command, int(step["SLURM_NTASKS"]), int(step["SLURM_NNODES"]))


def _mpirun(name: str, words: Sequence[str]) -> NoReturn:
    command, tasks = list(words), 0
    while command and command[0].startswith("-"):
        option, equals, joined = command.pop(0).lstrip("-").partition("=")
        count = 0 if equals else _MPI_VALUES.get(option, 0)
        values, command = [joined] if equals else command[:count], command[count:]
        if option in ("n", "np", "c"):
            tasks = _number(values[0], 0)
        elif option in ("x", "env", "genv"):
            export(["=".join(values)])
        elif option == "wdir":
            os.chdir(values[0])
    for each in "", "LOCAL_":
        os.environ.update({f"OMPI_COMM_WORLD_{each}RANK": "0", f"OMPI_COMM_WORLD_{each}SIZE": "1"})
    _run_first_task(name, command, tasks, 1)


def _run_first_task(name: str, command: list[str], tasks: int, nodes: int) -> NoReturn:
    os.environ[LAUNCHER] = json.dumps([name, tasks, nodes])
    if not command:
        sys.exit(f"{name}: no program was given")
    os.execvp(command[0], command)


def _nvidia_smi(words: Sequence[str], devices: int) -> None:
    fields = "".join(re.findall(r"--query-gpu[= ](\S+)", " ".join(words))[:1])
    if fields and "noheader" not in "".join(words):
        print(fields.replace(",", ", "))
    for index in range(0 if any("query-compute-apps" in word for word in words) else devices):
        known = _GPU | {"index": str(index), "count": str(devices), "gpu_name": _GPU["name"]}
        print(
            ", ".join(known.get(each, "0") for each in fields.split(",")) if fields else f"GPU {index}: {_GPU['name']}"
        )


def _mkdir(words: Sequence[str]) -> None:
    """`mkdir -p` changes into each folder that it makes, which Landlock's layer cannot offer."""
    for before, word in zip(["", *words], words, strict=False):
        if not word.startswith("-") and before not in ("-m", "--mode", "-pm"):
            os.makedirs(word, exist_ok=True)


def main(devices: int, name: str, words: Sequence[str]) -> int | str:
    for number in signal.SIGPIPE, signal.SIGXFSZ:  # which Python ignores, and a program would inherit
        signal.signal(number, signal.SIG_DFL)
    if name in REFUSED:
        return f"instep check does not run `{name}`, since its work would be outside the sandbox"
    if name == "sbatch":
        return _sbatch(words, devices)
    if name == "srun":
        _srun(words, devices)
    elif name in LAUNCHERS:
        _mpirun(name, words)
    elif name == "nvidia-smi":
        _nvidia_smi(words, devices)
    elif name == "mkdir":
        _mkdir(words)
    elif name == "scontrol" and any(word.startswith("hostname") for word in words):
        print("localhost\n" * _number(os.environ.get("SLURM_NNODES"), 1), end="")
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main(int(sys.argv[1]), sys.argv[2], sys.argv[3:]))
    except (OSError, ValueError) as error:
        sys.exit(f"{sys.argv[2]}: {error}")
