"""What each slug means. A TOML file's name begins with its kind, and it has one table a slug."""

import tomllib
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from msgspec import Struct

from instep.report.model import KINDS, Finding, Kind

# The frameworks for which an entry may have a fix of its own, each with its name in a sentence. TRL's are Trainers.
FRAMEWORKS = {
    "trainer": "the Hugging Face Trainer",
    "lightning": "Lightning",
    "accelerate": "Accelerate",
    "deepspeed": "DeepSpeed",
}


class CatalogueEntry(Struct, frozen=True):
    kind: Kind
    slug: str
    title: str
    cause: str
    example: str  # a few lines of Python that have the fault
    fix: str
    fixes: dict[str, str] = {}  # by framework; each stands in the place of `fix`, so it must hold wherever that does

    def fix_for(self, frameworks: Iterable[str]) -> str:
        """That of the first of these frameworks that has one."""
        return next((self.fixes[each] for each in frameworks if each in self.fixes), self.fix)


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
