"""Trying every operation on every device, and putting the verdicts into a report."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np
import torch

from instep.doctor import draws, kernels
from instep.library.rng_state import RngState, accelerators
from instep.report import Finding, NotChecked, Report, phrases
from instep.report.catalogue import finding

Operation = TypeVar("Operation")
Verdict = TypeVar("Verdict")


def devices() -> list[torch.device]:
    return [torch.device("cpu"), *accelerators()]


def examine(chosen: Sequence[torch.device]) -> Report:
    """Only broken seeding and restoring are errors. The generators and torch's settings are left as they were."""
    report = Report(command="doctor", remarks=[f"torch {torch.__version__}, numpy {np.__version__}"])
    findings: list[tuple[torch.device, Finding]] = []
    with RngState.capture(), warnings.catch_warnings(action="ignore"):
        for device in chosen:
            findings += [(device, each) for each in _examine(device, report)]
    report.findings = sorted(_merged(findings), key=lambda each: each.severity)
    if not report.not_checked and not any(each.kind == "unrepeatable" for each in report.findings):
        report.passed = ["unrepeatable"]
        tried = sum(len(draws.table(device)) + len(kernels.TABLE) for device in chosen)
        report.examined["unrepeatable"] = f"{phrases.count(len(chosen), 'device')}, {phrases.count(tried, 'operation')}"
    return report


def _examine(device: torch.device, report: Report) -> Iterator[Finding]:
    randoms = _judge_all(draws.table(device), draws.judge, device, report)
    commons = _judge_all(kernels.TABLE, kernels.judge, device, report)
    sound = sum(not any(verdict) for verdict in randoms.values())
    repeating = sum(not verdict.repeating for verdict in commons.values())
    if randoms or commons:
        report.remarks.append(
            f"{device} ({_name(device)}): seeding and restoring reproduce {sound} of {len(randoms)} random "
            f"operations; {repeating} of {len(commons)} common operations are deterministic"
        )
    yield from _generator_findings(randoms, device)
    yield from _kernel_findings(commons)


def _judge_all(
    table: Mapping[str, Operation],
    judge: Callable[[Operation, torch.device], Verdict],
    device: torch.device,
    report: Report,
) -> dict[str, Verdict]:
    verdicts = {}
    failures: dict[str, list[str]] = {}
    for name, operation in table.items():
        try:
            verdicts[name] = judge(operation, device)
        except Exception as error:  # a device that is full, or lacks the kernel
            failures.setdefault(f"{type(error).__name__}: {error}".splitlines()[0], []).append(name)
    for failure, names in failures.items():
        # Most GPUs lack one of the kernels. A device that is full or runs nothing has not been tested.
        is_waived = bool(verdicts) and "out of memory" not in failure
        reason = f"{phrases.names(names)} on {device} raised {failure}"
        report.not_checked.append(NotChecked("unrepeatable", reason, is_waived))
    return verdicts


def _generator_findings(verdicts: dict[str, draws.DrawResult], device: torch.device) -> Iterator[Finding]:
    unseeded = {name: ", and ".join(filter(None, each)) for name, each in verdicts.items() if each.seeding}
    unrestored = {name: each.restoring for name, each in verdicts.items() if each.restoring and not each.seeding}
    if device.type == "cuda" and unrestored.pop(draws.RNN_DROPOUT, ""):
        # By design, in every build: cuDNN keeps a state of its own, which is derived anew after each seeding.
        yield finding("cudnn-rnn-state", "a saved state does not hold the dropout of cuDNN's RNNs", severity="note")
    for slug, cause, faults in [
        ("seeding-broken", "seeding does not control", unseeded),
        ("restoring-broken", "restoring a saved state does not reproduce", unrestored),
    ]:
        if faults:
            details = [f"{name} {fault}" for name, fault in faults.items()]
            yield finding(slug, f"{cause} {phrases.names(list(faults))}", details=details)


def _kernel_findings(verdicts: dict[str, kernels.KernelResult]) -> Iterator[Finding]:
    for slug, claim, question in [
        ("kernel-varies", "gave different results from the same inputs", "repeating"),
        ("batch-size-rounding", "rounded a sample's result differently at a different batch size", "batch"),
        ("thread-count-rounding", "rounded differently with a different number of threads", "threads"),
    ]:
        details = [
            f"{name}: the {change.where} differs by {phrases.percent(change.size)}"
            + f"; {verdict.remedy}" * (question == "repeating")
            for name, verdict in verdicts.items()
            if (change := getattr(verdict, question))
        ]
        if details:
            yield finding(slug, f"{phrases.count(len(details), 'operation')} {claim}", severity="note", details=details)


def _merged(findings: list[tuple[torch.device, Finding]]) -> Iterator[Finding]:
    """One finding for the devices on which the same operations behave alike."""
    groups: dict[tuple[str, ...], list[tuple[torch.device, Finding]]] = {}
    for device, each in findings:
        operations = [detail.partition(":")[0] for detail in each.details]
        groups.setdefault((device.type, each.slug, *operations), []).append((device, each))
    for group in groups.values():
        first = group[0][1]
        first.message = f"on {', '.join(str(device) for device, _ in group)}, {first.message}"
        yield first


def _name(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{torch.backends.cpu.get_cpu_capability()}; threads: {', '.join(map(str, kernels.thread_counts()))}"
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
