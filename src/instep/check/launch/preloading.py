"""Which of the script's imports a warm parent can make for it."""

import ast
import os
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path

from instep.check.job import CheckJob
from instep.instrument.environment import python_path
from instep.instrument.user_code import is_user_file

# Slow to import, and safe to fork: they start no work and read nothing about the rank that is not put right.
_HEAVY = frozenset(
    {"torch", "torchvision", "torchmetrics", "timm", "lightning", "pytorch_lightning", "lightning_fabric"}
    | {"accelerate", "transformers", "diffusers", "peft", "trl", "datasets", "evaluate", "scipy", "sklearn"}
)
_INSTALLED = {"site-packages", "dist-packages"}
_MOST_FILES = 200
_SURROUNDINGS = ("environ", "putenv", "sys.path", "load_dotenv")


def statements(job: CheckJob) -> list[str]:
    """The imports of heavy libraries that run before the script touches its environment or its import path."""
    if newly_installed(job):
        return []
    script = Path(job.folder, job.program).resolve()
    script = job.files.find(script) if job.files and not script.exists() else script
    folder = Path(job.folder) if job.module else script.parent
    start = _module_file(folder, job.program, "__main__") if job.module else script
    found = []
    for node in _leading_imports(start, [folder, *map(Path, _import_path(job))], set()):
        if node is None:
            break
        names = [node.module or ""] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
        if all(_is_preloadable(name.partition(".")[0], folder, job) for name in names):
            found.append(ast.unparse(node))
    return list(dict.fromkeys(found))


def users_packages(job: CheckJob) -> tuple[str, ...]:
    """The installed ones that count as the user's: those that are listed, and the program that `-m` runs.

    A framework is no such program, and neither is a tool that is given the script to run.
    """
    package = job.program.partition(".")[0]
    is_program = job.module and package not in _HEAVY and not any(each.endswith(".py") for each in job.arguments)
    return (*job.packages, package) if is_program else job.packages


def newly_installed(job: CheckJob) -> list[str]:
    """What the job's command has put among the installed packages. A parent would load the real ones."""
    written = job.files.written if job.files else ()
    return [path for path in written if os.path.basename(os.path.dirname(path)) in _INSTALLED and _is_package(path)]


def _is_package(path: str) -> bool:
    """Any write into a package, as of a cache, makes its folder count as written."""
    return path.endswith((".pth", ".dist-info"))


def _leading_imports(
    file: Path | None, folders: list[Path], seen: set[Path]
) -> Iterator[ast.Import | ast.ImportFrom | None]:
    """In the order in which they run, through the user's own modules. None is where imports may begin to differ."""
    if file is None or file in seen or len(seen) >= _MOST_FILES:
        return
    seen.add(file)
    try:
        body = ast.parse(file.read_bytes()).body
    except (OSError, SyntaxError, ValueError, RecursionError):
        return
    body = _as_main(body) if len(seen) == 1 else body
    for index, node in enumerate(body):
        if isinstance(node, ast.Import):
            yield node
            for module in (each for alias in node.names for each in _users_modules(folders, alias.name)):
                yield from _leading_imports(module, folders, seen)
        elif isinstance(node, ast.ImportFrom):
            homes = folders if not node.level else [file.parent.joinpath(*[".."] * (node.level - 1)).resolve()]
            yield from [] if node.level else [node]
            for alias in node.names:
                for module in _users_modules(homes, f"{node.module}.{alias.name}" if node.module else alias.name):
                    yield from _leading_imports(module, folders, seen)
        elif _changes_surroundings(node) and any(map(_is_import, body[index:])):
            yield None


def _as_main(body: list[ast.stmt]) -> list[ast.stmt]:
    """A script's statements, with the imports that it puts off in order to show its help sooner."""
    functions = [node for node in body if isinstance(node, ast.FunctionDef)]
    run = [each for node in body for each in (node.body if isinstance(node, ast.If) and _is_main(node) else [node])]
    if any(map(_mentions_surroundings, functions)):  # such a function may be called at any time
        called = next((index for index, node in enumerate(run) if node not in body and not _is_import(node)), len(run))
        return run[:called] + [node for node in run[called:] if node in body]
    return run + [node for function in functions for node in function.body if _is_import(node)]


def _is_main(node: ast.If) -> bool:
    return ast.unparse(node.test) == "__name__ == '__main__'"


def _is_import(node: ast.stmt) -> bool:
    return isinstance(node, ast.Import | ast.ImportFrom)


def _changes_surroundings(node: ast.stmt) -> bool:
    return not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) and _mentions_surroundings(node)


def _mentions_surroundings(node: ast.stmt) -> bool:
    names = (ast.unparse(each) for each in ast.walk(node) if isinstance(each, ast.Name | ast.Attribute))
    return any(word in name for name in names for word in _SURROUNDINGS)


def _users_modules(folders: list[Path], name: str) -> Iterator[Path]:
    """The user's files that importing a dotted name runs, a package before its modules."""
    parts = name.split(".")
    for length in range(1, len(parts) + 1):
        file = next(filter(None, (_module_file(folder, ".".join(parts[:length])) for folder in folders)), None)
        if file and is_user_file(str(file)):
            yield file


def _import_path(job: CheckJob) -> list[str]:
    return [*(os.path.join(job.folder, each) for each in python_path(job.environment)), *sys.path]


def _module_file(folder: Path, name: str, inside: str = "__init__") -> Path | None:
    base = folder.joinpath(*name.split("."))
    return next((path for path in (base / f"{inside}.py", Path(f"{base}.py")) if os.path.isfile(path)), None)


def _is_preloadable(package: str, folder: Path, job: CheckJob) -> bool:
    if package not in _HEAVY or package in job.packages or _module_file(folder, package):
        return False
    spec = PathFinder.find_spec(package, _import_path(job))
    return bool(spec and spec.origin and _INSTALLED & set(Path(spec.origin).parts))
