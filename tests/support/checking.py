"""Asks the `scaling` question of many scripts, from one pair of warm parents."""

import contextlib
import tempfile
from pathlib import Path
from unittest import mock

import instep
from instep.check import driver, sandbox
from instep.check.launch import fork_servers, session
from instep.check.resume.launches import PLUGIN as RESUME_PLUGIN
from instep.check.scaling.launches import PLUGIN


class Asker:
    def __init__(self, *imports):
        self._scratch = tempfile.TemporaryDirectory()
        statements = [*(f"import {name}" for name in (*driver.probes(), PLUGIN, RESUME_PLUGIN)), *imports]
        self._parents = fork_servers.Parents(Path(self._scratch.name), statements, sandbox.library_environment(False))

    def close(self):
        self._parents.close()
        self._scratch.cleanup()

    def __call__(self, text, *arguments, nproc=2, skip=("unrepeatable", "data", "rng"), **options):
        kept = mock.Mock(wraps=self._parents, controls=self._parents.controls, close=lambda: None)
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            Path("train.py").write_text(text)
            with mock.patch.object(session, "Parents", return_value=kept):
                return instep.check("train.py", *arguments, nproc=nproc, skip=skip, timeout=100, **options)
