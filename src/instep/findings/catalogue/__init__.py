"""What each slug means. There is one TOML file a kind, with one table a slug."""

import tomllib
from functools import cache
from pathlib import Path
from typing import Any

from msgspec import Struct

from instep.findings.model import KINDS, Finding, Kind


class Entry(Struct, frozen=True):
    kind: Kind
    slug: str
    title: str
    cause: str
    example: str  # a few lines of Python that have the fault
    fix: str


@cache
def entries() -> dict[str, Entry]:
    tables = {kind: tomllib.loads(Path(__file__).with_name(f"{kind}.toml").read_text("utf-8")) for kind in KINDS}
    return {slug: Entry(kind, slug, **fields) for kind in KINDS for slug, fields in tables[kind].items()}


def finding(slug: str, message: str, **fields: Any) -> Finding:
    """A finding of a catalogued slug. Its fix is the catalogue's unless a more specific one is given."""
    entry = entries()[slug]
    return Finding(kind=entry.kind, slug=slug, message=message, **{"fix": entry.fix, **fields})
