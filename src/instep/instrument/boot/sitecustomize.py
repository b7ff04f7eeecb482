"""Python imports this at start-up in each process of a job, since instep puts its folder on PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys


def _attach() -> None:
    try:
        for name in filter(None, os.environ.get("INSTEP_ATTACH", "").split(",")):
            importlib.import_module(name).attach()
    except Exception as error:
        # A job may well run helpers under another Python, which has no instep.
        if not (isinstance(error, ModuleNotFoundError) and error.name == "instep"):
            sys.stderr.write(f"instep: process {os.getpid()} is not watched: {error!r}\n")


def _run_the_one_that_this_hides() -> None:
    spec = importlib.machinery.PathFinder.find_spec(__name__)
    if spec and spec.loader:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
_attach()
_run_the_one_that_this_hides()
