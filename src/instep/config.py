"""`[tool.instep]` in pyproject.toml."""

import tomllib
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from instep.report import catalogue
from instep.report.model import Kind


class SettingsError(ValueError):
    """A setting, or a slug given by the user, is wrong."""


class Settings(Struct, frozen=True, rename="kebab"):
    nproc_per_node: Annotated[int, Meta(ge=1)] = 2
    skip: tuple[Kind, ...] = ()
    resume_with: str | None = None
    strict: bool = False
    against: str = ""
    full_size: bool = False
    packages: tuple[str, ...] = ()
    format: Literal["text", "github"] = "text"
    depth: Literal["step", "module", "op"] = "step"
    ignore: tuple[str, ...] = ()
    per_file_ignores: dict[str, tuple[str, ...]] = {}  # once loaded, its patterns are absolute


def load(start: Path | None = None) -> Settings:
    """From the nearest pyproject.toml that has the table, in `start` or the working folder, or above it."""
    folder = (start or Path()).absolute()
    for parent in (folder, *folder.parents):
        path = parent / "pyproject.toml"
        if (table := _table(path)) is not None:
            try:
                return _settings(table, parent)
            except (msgspec.ValidationError, SettingsError) as error:
                raise SettingsError(f"{path}: [tool.instep]: {str(error).replace('`$.', '`')}") from None
        if (parent / ".git").exists():
            break
    return Settings()


def slug(text: str) -> str:
    """The catalogue's slug, from itself or from `kind/slug` as a finding's title has it."""
    kind, _, name = text.strip().rpartition("/")
    entry = catalogue.entries().get(name)
    if entry is None or kind not in ("", entry.kind):
        advice = _nearest(name, list(catalogue.entries())) or " (`instep explain` lists them)"
        raise SettingsError(f"unknown slug {text!r}{advice}")
    return name


def _table(path: Path) -> Any:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    if b"instep" not in content:  # another tool's broken file must not stop a job
        return None
    try:
        tools = tomllib.loads(content.decode("utf-8-sig")).get("tool")
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise SettingsError(f"{path} is not valid TOML in UTF-8: {error}") from None
    return tools.get("instep") if isinstance(tools, dict) else None


def _settings(table: Any, folder: Path) -> Settings:
    keys = list(Settings.__struct_encode_fields__)
    for key in table if isinstance(table, dict) else ():
        if key not in keys:
            raise SettingsError(f"unknown key {key!r}" + (_nearest(key, keys) or f" (the keys are {', '.join(keys)})"))
    given = msgspec.convert(table, Settings)
    root = str(folder.resolve()).replace("[", "[[]")
    by_file = {str(Path(root, glob)): tuple(map(slug, slugs)) for glob, slugs in given.per_file_ignores.items()}
    return msgspec.structs.replace(given, ignore=tuple(map(slug, given.ignore)), per_file_ignores=by_file)


def _nearest(word: str, choices: list[str]) -> str:
    return "".join(f" (did you mean {match!r}?)" for match in get_close_matches(word, choices, n=1))
