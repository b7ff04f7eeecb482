"""What the benchmarks share: timing commands turn by turn, and printing a figure beside its target."""

import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

LOCAL = ["--standalone", "--local-addr", "127.0.0.1"]
INSTEP = [sys.executable, "-m", "instep"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
SCRIPTS = Path(__file__).with_name("scripts")

# Each connection to a TCPStore asks the DNS for its own name, and an answer that is lost would add 5 s to a figure.
os.environ |= {"RES_OPTIONS": "attempts:0", "TORCH_CPP_LOG_LEVEL": "ERROR"}
# An installed package has its bytecode, as torch does. A clone has none where Python is told not to write it.
compileall.compile_dir(Path(__file__).parents[1] / "src", quiet=1)


def execute(command: Sequence[object], status: int = 0, **options: Any) -> str:
    """Run a command that must exit with `status`, and return its output."""
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, timeout=600, **options)
    if done.returncode != status:
        raise SystemExit(f"{command} exited {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def interleave(measures: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """The median of each measure. They take turns, so that a slow spell of the machine hits all alike."""
    rows = [{name: measure() for name, measure in measures.items()} for _ in range(rounds)]
    return {name: statistics.median(row[name] for row in rows) for name in measures}


def run_parts(parts: Mapping[str, Callable[[], object]]) -> None:
    """Those that the command line names, or else all."""
    if unknown := [name for name in sys.argv[1:] if name not in parts]:
        raise SystemExit(f"there is no part {unknown[0]!r}; the parts are {', '.join(parts)}")
    for name in sys.argv[1:] or parts:
        parts[name]()


def in_a_folder(measure: Callable[..., object], *arguments: object) -> None:
    """Call `measure(folder, *arguments)` with an empty temporary folder."""
    with tempfile.TemporaryDirectory() as name:
        measure(Path(name), *arguments)


def figure(name: str, value: float, unit: str, at_most: float | None = None, beside: str = "") -> None:
    target = "" if at_most is None else f"at most {at_most:g}: {'met' if value <= at_most else 'MISSED'}"
    print(f"{name:<62}{value:>10.4g} {unit:<4}{target:<24}{beside}".rstrip(), flush=True)
