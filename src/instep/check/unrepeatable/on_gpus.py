"""Two runs on real GPUs may differ by kernels that have no deterministic form, which is no fault of the script's."""

import copy
from collections.abc import Callable

from instep.check.answer import Answer
from instep.check.launch.session import Session

_KERNELS = "two runs on the GPUs differ, even with torch's deterministic kernels"


def judged_on_the_cpu(session: Session, on_gpus: Answer, compare: Callable[[Session], Answer]) -> Answer:
    """Simulated GPUs have every other source of nondeterminism, so their answer is taken."""
    if not session.first.used_gpus or not any(each.is_fault for each in on_gpus.findings):
        return on_gpus
    simulated = copy.copy(session)
    simulated.device = "cpu"
    simulated.first = simulated.launch("first run on the CPU", audited=True)
    if not simulated.first.problem and not (on_cpu := compare(simulated)).gaps:
        if not any(each.is_fault for each in on_cpu.findings):
            on_cpu.remarks.append(
                f"{_KERNELS}; on the CPU they are identical, so the cause is a nondeterministic kernel"
            )
        return on_cpu
    if unknown := [each for each in on_gpus.findings if each.slug == "source-unknown"]:
        on_gpus.findings = [each for each in on_gpus.findings if each not in unknown]
        on_gpus.gaps.append(
            f"{_KERNELS}; an extension's kernel may be why, and the script cannot be compared on the CPU. "
            "Turn such kernels off for the check, or pass --skip unrepeatable"
        )
    return on_gpus
