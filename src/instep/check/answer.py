"""What a question of `check` returns. It cannot say "passed": the driver concludes that from its evidence."""

from dataclasses import dataclass, field

from instep.report import Finding, phrases
from instep.report.sample_map import ProcessEpoch

ONE_PROCESS = "the script ran as one process"


@dataclass(kw_only=True)
class Answer:
    findings: list[Finding] = field(default_factory=list)
    examined: str = ""  # see `evidence`
    gaps: list[str] = field(default_factory=list)  # why some of it could not be examined
    not_applicable: str = ""  # why it is certain that there is nothing to examine
    remarks: list[str] = field(default_factory=list)
    seen: list[ProcessEpoch] = field(default_factory=list)


def evidence(**counts: int) -> str:
    """'2 ranks, 12 steps' from `rank=2, step=12`. It is empty, and so no evidence, if any count is zero."""
    return ", ".join(phrases.count(number, noun) for noun, number in counts.items()) if all(counts.values()) else ""
