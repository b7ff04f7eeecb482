"""What each slug means. A TOML file's name begins with its kind, and it has one table a slug."""

import tomllib
from functools import cache
from pathlib import Path
from typing import Any

from msgspec import Struct

from instep.report.model import KINDS, Finding, Kind


class CatalogueEntry(Struct, frozen=True):
    kind: Kind
    slug: str
    title: str
    cause: str
    example: str  # a few lines of Python that have the fault
    fix: str


@cache
def entries() -> dict[str, CatalogueEntry]:
    return {
        slug: CatalogueEntry(kind, slug, **fields)
        for kind in KINDS
        for path in sorted(Path(__file__).parent.glob(f"{kind}*.toml"), key=lambda path: path.stem)
        for slug, fields in tomllib.loads(path.read_text("utf-8")).items()
    }


def finding(slug: str, message: str, **fields: Any) -> Finding:
    """A finding of a catalogued slug. Its fix is the catalogue's unless a more specific one is given."""
    entry = entries()[slug]
    return Finding(kind=entry.kind, slug=slug, message=message, **{"fix": entry.fix, **fields})
