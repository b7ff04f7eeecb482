"""Which of the script's imports a warm parent can make for it."""

import ast
import os
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path

from instep.check.job import CheckJob
from instep.instrument.environment import python_path

# Slow to import, and safe to fork: they start no work and read nothing about the rank that is not put right.
_HEAVY = frozenset(
    {"torch", "torchvision", "torchmetrics", "timm", "lightning", "pytorch_lightning", "lightning_fabric"}
    | {"accelerate", "transformers", "diffusers", "peft", "scipy", "sklearn"}
)
_INSTALLED = {"site-packages", "dist-packages"}
_MOST_FILES = 200


def statements(job: CheckJob) -> list[str]:
    """The imports of heavy libraries that run before the script touches its environment or its import path."""
    if newly_installed(job):
        return []
    script = Path(job.folder, job.program).resolve()
    script = job.files.find(script) if job.files and not script.exists() else script
    folder = Path(job.folder) if job.module else script.parent
    start = _module_file(folder, job.program, "__main__") if job.module else script
    found = []
    for node in _leading_imports(start, folder, set()):
        if node is None:
            break
        names = [node.module or ""] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
        if all(_is_preloadable(name.partition(".")[0], folder, job) for name in names):
            found.append(ast.unparse(node))
    return list(dict.fromkeys(found))


def newly_installed(job: CheckJob) -> list[str]:
    """What the job's command has put among the installed packages. A parent would load the real ones."""
    written = job.files.written if job.files else ()
    return [path for path in written if os.path.basename(os.path.dirname(path)) in _INSTALLED and _is_package(path)]


def _is_package(path: str) -> bool:
    """Any write into a package, as of a cache, makes its folder count as written."""
    return path.endswith((".pth", ".dist-info"))


def _leading_imports(file: Path | None, folder: Path, seen: set[Path]) -> Iterator[ast.Import | ast.ImportFrom | None]:
    """In the order in which they run, through the user's own modules. None is where imports may begin to differ."""
    if file is None or file in seen or len(seen) >= _MOST_FILES:
        return
    seen.add(file)
    try:
        body = ast.parse(file.read_bytes()).body
    except (OSError, SyntaxError, ValueError, RecursionError):
        return
    if len(seen) == 1 and _INSTALLED & {*file.parts}:  # a console program puts its imports off, to show its help sooner
        body = [each for node in body for each in (node.body if isinstance(node, ast.FunctionDef) else [node])]
    for index, node in enumerate(body):
        if isinstance(node, ast.Import):
            yield node
            for alias in node.names:
                yield from _leading_imports(_module_file(folder, alias.name), folder, seen)
        elif isinstance(node, ast.ImportFrom):
            home = folder if not node.level else file.parent.joinpath(*[".."] * (node.level - 1))
            yield from [] if node.level else [node]
            for name in (node.module, *(f"{node.module or ''}.{alias.name}" for alias in node.names)):
                yield from _leading_imports(_module_file(home, name or ""), folder, seen)
        elif _changes_surroundings(node) and any(
            isinstance(each, ast.Import | ast.ImportFrom) for each in body[index:]
        ):
            yield None


def _changes_surroundings(node: ast.stmt) -> bool:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return False
    text = ast.unparse(node)
    return any(word in text for word in ("environ", "putenv", "sys.path", "load_dotenv"))


def _module_file(folder: Path, name: str, inside: str = "__init__") -> Path | None:
    base = folder.joinpath(*name.split("."))
    return next((path for path in (base / f"{inside}.py", Path(f"{base}.py")) if os.path.isfile(path)), None)


def _is_preloadable(package: str, folder: Path, job: CheckJob) -> bool:
    if package not in _HEAVY or package in job.packages or _module_file(folder, package):
        return False
    spec = PathFinder.find_spec(
        package, [*(os.path.join(job.folder, each) for each in python_path(job.environment)), *sys.path]
    )
    return bool(spec and spec.origin and _INSTALLED & set(Path(spec.origin).parts))
