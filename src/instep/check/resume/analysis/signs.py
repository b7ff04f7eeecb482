"""Signs in the user's source that a script can save or load where the first launch did not come.

They only ever lead to more launches, which then decide.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from instep.check.resume.events import Option

_SAVES = re.compile(
    r"\b(torch|dcp|checkpoint|fabric|accelerator)\.save\(|\b(async_save|save_file|save_model|save_state)\b"
    r"|\b(save_checkpoint|save_pretrained|pickle\.dump|savez\w*)\("
)
_LOADS = re.compile(
    r"\b(torch|dcp|checkpoint|fabric|pickle)\.load\(|\b(load_state_dict|set_\w*state_dict|load_file|load_state)\("
    r"|\b(load_checkpoint|load_from_checkpoint)\(|\b(resume_from_checkpoint|ckpt_path|get_last_checkpoint)\b"
    r"|\.train\((?!\)|True|False|mode)"
)
_CLOCKS = re.compile(r"\b(time|monotonic|perf_counter|now)\(\)")
_RESUMES = re.compile(r"resum|continu|restor|restart|from.?(checkpoint|ckpt)|load.?(checkpoint|ckpt|path|dir|from)")


def read_sources(paths: Iterable[str]) -> str:
    texts = []
    for path in paths:
        with suppress(OSError):
            texts.append(Path(path).read_text(errors="replace"))
    return "\n".join(texts)


def may_save(text: str) -> bool:
    return bool(_SAVES.search(text))


def may_load(text: str) -> bool:
    return bool(_LOADS.search(text))


def reads_clock(text: str) -> bool:
    return bool(_CLOCKS.search(text))


def suggested_arguments(options: Iterable[Option]) -> str | None:
    """A guess from the names of the script's options."""
    for option in options:
        if choice := next(filter(_RESUMES.search, option.choices), None):
            return f"{option.flag}={choice}"
        if _RESUMES.search(option.flag.lower()):
            return f"{option.flag} {{checkpoint}}" if option.takes_value else option.flag
    return None
