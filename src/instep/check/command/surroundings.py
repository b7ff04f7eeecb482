"""What a command finds in its sandbox: instep in every Python process, and stand-ins for a cluster's programs."""

import os
import shlex
import shutil
import site
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

import instep
from instep.check.command import programs, steps
from instep.check.sandbox import Sandbox
from instep.instrument.environment import injecting

# Once a job has been checked, a step may fail for want of its last checkpoint or of the network. With `set -e`, that
# would hide a second job.
_NOTE_FAILURES = """
set -E
trap 'echo "${BASH_SOURCE[0]:-command}:$LINENO" >> "$_instep_failed"; if [ -e "$_instep_checked" ]; then set +e; fi' ERR
"""
# Under Landlock, a folder that the command has made exists only in the layer.
_ENTER_THE_LAYER = """
cd() {{
    local from=$PWD to=${{!#}}
    case $#:$to in
        0:* | *:-*) builtin cd "$@"; return ;;
        *:/*) ;;
        *) to=$PWD/$to ;;
    esac
    to=$(realpath -ms -- "$to")
    builtin cd "${{@:1:$#-1}}" "$to" 2>/dev/null && return
    [ -d "$to" ] || {{ builtin cd "$to"; return; }}
    builtin cd {layer}"$(realpath -- "$to")" && PWD=$to OLDPWD=$from
}}
pwd() {{
    local found
    found=$(builtin pwd "$@") && printf '%s\\n' "${{found#{layer}}}"
}}
mkdir() {{
    case " $* " in
        *" -p "* | *" -pv "* | *" -vp "* | *" --parents "*) {mkdir} "$@" ;;
        *) command mkdir "$@" ;;
    esac
}}
"""


def places() -> list[str]:
    """The real paths that `Surroundings` covers in the sandbox."""
    return [_start_up_file(), *_installed().values()]


def _start_up_file() -> str:
    """Python runs it whatever the command does to PYTHONPATH. It is the last, so every package can be imported."""
    folders = [folder for folder in site.getsitepackages() if os.path.isdir(folder)] or [sysconfig.get_path("purelib")]
    return os.path.join(os.path.realpath(folders[-1]), "~instep-check.pth")


def _installed() -> dict[str, str]:
    """A program that is a link may be one with many names, so the link is covered and not what it leads to."""
    found = {name: path for name in programs.ALWAYS if (path := shutil.which(name))}
    return {name: os.path.join(os.path.realpath(os.path.dirname(path)), name) for name, path in found.items()}


class Surroundings:
    def __init__(self, scratch: Path, shared: Path, box: Sandbox, devices: int) -> None:
        """`shared` is the folder of the requests, and the only one that the command really writes to."""
        self._scratch, self._shared, self._box, self._devices = scratch, shared, box, devices
        self._checked, self._failed = shared / "checked", shared / "failed"
        self.environment = dict(os.environ) | box.environment | {"PYTHONDONTWRITEBYTECODE": "1"}
        self.environment |= self._reach_every_python() | self._replace_programs() | self._prepare_bash()

    def note_a_checked_job(self) -> None:
        if not self._checked.exists():
            self._failed.unlink(missing_ok=True)
            self._checked.touch()

    @property
    def failed_at(self) -> str | None:
        """The first line of a bash script that failed: since the first job was checked, if one has been."""
        lines = self._failed.read_text(errors="replace").splitlines() if self._failed.exists() else []
        return os.path.basename(lines[0]) if lines else None

    def _reach_every_python(self) -> dict[str, str]:
        home, module = str(Path(instep.__file__).parents[1]), steps.__name__
        load = f"sys.path.append({home!a}); __import__({module!a}); sys.path.pop()"
        start = f"{load}; sys.modules[{module!a}].attach({str(self._shared)!a})"
        is_ours = f"os.path.realpath(sys.prefix) == {os.path.realpath(sys.prefix)!a}"
        if self._box.is_seen_by_all_programs:
            with suppress(OSError):  # as on a file system that no overlay can cover
                self._box.files.add(_start_up_file(), f"import os, sys; {is_ours} and exec({start!a})\n", 0o644)
                return {}
        return injecting(module) | {steps.FOLDER: str(self._shared)}

    def _replace_programs(self) -> dict[str, str]:
        (folder := self._scratch / "bin").mkdir()
        for name in *programs.ALWAYS, *(each for each in programs.WHERE_MISSING if not shutil.which(each)):
            (folder / name).write_text(self._stand_in(name))
            (folder / name).chmod(0o755)
        for name, path in _installed().items():  # for a command that gives the whole path, or sets its own PATH
            with suppress(OSError):
                self._box.files.add(path, self._stand_in(name), 0o755)
        # A user may run instep from a virtual environment that is not activated.
        folders, scripts = os.environ.get("PATH", os.defpath).split(os.pathsep), sysconfig.get_path("scripts")
        return {"PATH": os.pathsep.join([str(folder), *[scripts] * (scripts not in folders), *folders])}

    def _stand_in(self, name: str) -> str:
        return f'#!/bin/sh\nexec {self._call(name)} "$@"\n'

    def _call(self, name: str) -> str:
        return shlex.join([sys.executable, "-IS", programs.__file__, str(self._devices), name])

    def _prepare_bash(self) -> dict[str, str]:
        if not self._box.is_seen_by_all_programs:  # steps that run after a failed one could then do real harm
            return {}
        text = f". {shlex.quote(own)}\n" if (own := os.environ.get("BASH_ENV")) else ""
        text += f"_instep_checked={shlex.quote(str(self._checked))} _instep_failed={shlex.quote(str(self._failed))}"
        text += _NOTE_FAILURES
        if layer := self._box.layer_of_new_folders:
            text += _ENTER_THE_LAYER.format(layer=shlex.quote(layer), mkdir=self._call("mkdir"))
        (path := self._scratch / "bash-env").write_text(text)
        return {"BASH_ENV": str(path)}
