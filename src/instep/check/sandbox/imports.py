"""Under Landlock, lets Python import installed packages without waiting for the gate several times for each module."""

import importlib
import os
import posix
import site
import sysconfig
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from typing import Any

from instep.check.sandbox.plan import SandboxPlan
from instep.check.sandbox.seccomp import RESOLVED
from instep.torch_compat import patch


def install(plan: SandboxPlan) -> None:
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    twins = {f"{folder}/": plan.in_layer(os.path.realpath(folder)) for folder in folders}

    def is_installed(path: Any) -> bool:
        """And as it was: any change beneath a package's folder makes its twin in the layer."""
        folder = next((folder for folder in twins if str(path).startswith(folder)), None)
        if folder is None:
            return False
        package, is_inside, rest = str(path).removeprefix(folder).partition("/")
        twin = f"{twins[folder]}/{package}" if is_inside and rest else twins[folder]
        return not posix.access(twin, os.F_OK, dir_fd=RESOLVED)

    def stat(original: Callable[..., os.stat_result], path: Any) -> os.stat_result:
        return posix.stat(path, dir_fd=RESOLVED) if is_installed(f"{path}/") else original(path)

    def read(original: Callable[..., bytes], loader: Any, path: Any) -> bytes:
        if not is_installed(path):
            return original(loader, path)
        with open(posix.open(path, os.O_RDONLY, dir_fd=RESOLVED), "rb") as file:
            return file.read()

    patch.wrap(SourceFileLoader, "get_data", read)
    machinery = importlib.import_module("importlib._bootstrap_external")
    if hasattr(machinery, "_path_stat"):  # private, and only a saving
        patch.wrap(machinery, "_path_stat", stat)
