"""`instep.check`: the command, from Python."""

import os
import shlex
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from instep import config
from instep.check import driver
from instep.check import sandbox as sandboxes
from instep.check.command import driver as command
from instep.check.command import words
from instep.check.job import TIMEOUT_SECONDS, CannotCheck, CheckJob
from instep.check.launch.status import Progress
from instep.report import Report
from instep.report.ignores import Ignores

MOST_RANKS = 64


def check(
    script: str | os.PathLike[str] | Sequence[object],
    *arguments: object,
    nproc: int | None = None,
    module: bool = False,
    skip: Iterable[str] = (),
    ignore: Iterable[str] = (),
    strict: bool | None = None,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    against: str | Iterable[object] | None = None,
    full_size: bool | None = None,
    allow_network: bool = False,
    sandbox: bool = True,
    resume_with: str | None = None,
    timeout: float = TIMEOUT_SECONDS,
    progress: Progress = lambda text: None,
) -> Report:
    """Run a few steps of a script on `nproc` ranks, and report what is wrong. See `Report.ok` and `.findings`.

    The keywords are the flags of `instep check`, and `[tool.instep]` applies as it does there. With `module`,
    `script` is a module's name. A list is a launch command, as after `instep check --`.

    It raises ValueError if the check cannot start; a script that crashes is reported.
    """
    configured = config.load()
    ignores = Ignores(_several(ignore))
    is_one_word = isinstance(script, str | os.PathLike)
    given = [*map(_text, [script] if isinstance(script, str | os.PathLike) else script), *map(_text, arguments)]
    if not given:
        raise CannotCheck("the command is empty")
    is_command = not module and words.is_command(given[0])
    if is_command and is_one_word:
        raise CannotCheck(
            f"{given[0]!r} is not a Python script. To check a launch command, put `--` before it: `instep check -- "
            f"{given[0]} ...`. From Python, give the command as a list."
        )
    job = CheckJob(
        program=given[0],
        arguments=tuple(given[1:]),
        module=module,
        nproc=configured.nproc_per_node if nproc is None else nproc,
        skip=frozenset([*configured.skip, *_several(skip)]),
        device=device,
        against=_arguments(configured.against if against is None else against),
        full_size=configured.full_size if full_size is None else full_size,
        allow_network=allow_network,
        sandbox=sandbox,
        resume_with=configured.resume_with if resume_with is None else resume_with,
        timeout=timeout,
        packages=tuple(configured.packages),
    )
    if not (module or is_command or os.path.isfile(job.program)):
        raise CannotCheck(f"there is no script {'' if is_one_word else 'or program '}{job.program!r}")
    _validate(job)
    try:
        if is_command:
            report = command.run(words.executable(given), job, ignores, progress, may_add_ranks=nproc is None)
        else:
            report = driver.run(job, ignores, progress)
    except sandboxes.Unavailable as error:
        raise CannotCheck(str(error)) from None
    report.strict = configured.strict if strict is None else strict
    return ignores.apply(report)


def _text(word: object) -> str:
    return os.fsdecode(word) if isinstance(word, os.PathLike) else str(word)


def _arguments(given: str | Iterable[object]) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(given) if isinstance(given, str) else map(str, given))
    except ValueError as error:
        raise CannotCheck(f"cannot split the arguments of --against, {given!r}: {error}") from None


def _several(words: Iterable[str]) -> list[Any]:
    return [words] if isinstance(words, str) else list(words)


def _validate(job: CheckJob) -> None:
    questions = [*driver.GUARDED, *driver.QUESTIONS]
    if not 1 <= job.nproc <= MOST_RANKS:
        raise CannotCheck(f"the number of ranks must be from 1 to {MOST_RANKS}, not {job.nproc}; 2 shows most faults")
    if unknown := sorted(job.skip - {*questions}):
        raise CannotCheck(f"cannot skip {unknown[0]!r}: the questions are {', '.join(questions)}")
    if job.skip == {*questions}:
        raise CannotCheck("every question is skipped, so there is nothing to check")
    if job.device not in ("auto", "cpu", "cuda"):
        raise CannotCheck(f"the device must be auto, cpu or cuda, not {job.device!r}")
    try:
        shlex.split(job.resume_with or "")
    except ValueError as error:
        raise CannotCheck(f"cannot split --resume-with {job.resume_with!r} into arguments: {error}") from None
    if not job.timeout > 0:
        raise CannotCheck("the time limit must be above zero")
