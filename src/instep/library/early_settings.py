"""What a program that uses `Exact` must set before it builds its model: at `import instep`, or else at `instep.seed`.

Sums round by the number of threads, so `orthogonal_` or a dataset's mean would depend on the launcher. They get one,
as torchrun's ranks do by default. And older torch reads cuBLAS's workspace at its first matrix product. This imports no
torch.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FrameType, ModuleType

_ENTRY_POINTS = {"Exact", "make_exact"}
_settled = False
_modules = 0  # how many were loaded at the last search


def settle() -> None:
    """Leave the number of threads alone from now on."""
    global _settled
    _settled = True


def fix_cublas_workspace() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


def at_import() -> None:
    if named := _ENTRY_POINTS & _names(_running_modules()):
        fix_cublas_workspace()
        _pin()
    if "make_exact" in named:
        from instep.library.first_seeding import FIRST_SEEDING

        FIRST_SEEDING.watch()


def at_seed() -> None:
    """For a program that imported instep first in a module that does not name `Exact`."""
    global _modules
    if _settled or _modules == len(sys.modules):
        return
    _modules = len(sys.modules)
    names = _names(_running_modules()) | _names(_importers())
    if _ENTRY_POINTS & names:
        fix_cublas_workspace()
        if "set_num_threads" not in names:  # or the script may have chosen already
            _pin()


def _pin() -> None:
    settle()
    if hasattr(torch := sys.modules.get("torch"), "set_num_threads"):
        torch.set_num_threads(1)  # type: ignore[union-attr]
    else:
        os.environ.update(dict.fromkeys(["OMP_NUM_THREADS", *{"MKL_NUM_THREADS"} & os.environ.keys()], "1"))


def _is_own(namespace: dict[str, object]) -> bool:
    return str(namespace.get("__name__")).partition(".")[0] == "instep"


def _running_modules() -> Iterator[CodeType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code.co_name == "<module>" and not _is_own(frame.f_globals):
            yield frame.f_code
        frame = frame.f_back


def _importers() -> Iterator[CodeType]:
    for module in list(sys.modules.values()):
        namespace = vars(module) if type(module) is ModuleType else {}
        if not namespace.keys().isdisjoint(["instep", *_ENTRY_POINTS]) and not _is_own(namespace):
            with suppress(AttributeError, ImportError, OSError, SyntaxError):
                yield from filter(None, [namespace["__loader__"].get_code(namespace["__name__"])])


def _names(codes: Iterator[CodeType]) -> set[str]:
    """The globals and attributes that this code names, also in its functions."""
    found: set[str] = set()
    for code in codes:
        found |= {*code.co_names, *_names(each for each in code.co_consts if isinstance(each, CodeType))}
    return found
