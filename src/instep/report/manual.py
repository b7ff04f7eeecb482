"""The catalogue, as `instep explain` prints it and as the docs have it."""

from collections.abc import Iterable
from itertools import groupby
from textwrap import dedent, fill, indent

from instep.report.catalogue import FRAMEWORKS, CatalogueEntry

_PREFACE = """# Findings

Each finding has a kind and a slug, shown as `error[kind/slug]`. `instep explain SLUG` prints its causes, an example,
and the fix for each framework. To accept a finding that you intend, see [ignores](ci.md#accepting-a-finding).

<!-- Written by `instep explain --markdown` from src/instep/report/catalogue. Edit the catalogue, not this page. -->
"""


def index(entries: Iterable[CatalogueEntry]) -> str:
    rows = [(f"{entry.kind}/{entry.slug}", entry.title) for entry in entries]
    width = max((len(name) for name, _ in rows), default=0)
    return "".join(f"{name:<{width}}  {title}\n" for name, title in rows)


def explanation(entry: CatalogueEntry) -> str:
    parts = [
        f"{entry.kind}/{entry.slug}: {entry.title}",
        _prose(entry.cause),
        "Example:",
        indent(_code(entry), "    "),
        _prose(f"Fix: {entry.fix}"),
        *(_prose(f"With {FRAMEWORKS[name]}: {fix}") for name, fix in entry.fixes.items()),
        f"If it is intended, write `# instep: ignore[{entry.slug}]` on the line, or pass `--ignore {entry.slug}`.",
    ]
    return "\n\n".join(parts) + "\n"


def markdown(entries: Iterable[CatalogueEntry]) -> str:
    """Only each finding's meaning and general fix. The rest is in its `explanation`."""
    parts = [_PREFACE.rstrip()]
    for kind, members in groupby(entries, lambda entry: entry.kind):
        parts.append(f"## {kind}")
        for entry in members:
            meaning = entry.title[0].upper() + entry.title[1:]
            parts += [f"### {entry.slug}", _prose(f"{meaning}. **Fix:** {entry.fix.strip()}.")]
    return "\n\n".join(parts) + "\n"


def _code(entry: CatalogueEntry) -> str:
    return dedent(entry.example).strip("\n")


def _prose(text: str) -> str:
    paragraphs = (" ".join(paragraph.split()) for paragraph in text.strip().split("\n\n"))
    return "\n\n".join(fill(each, 100, break_long_words=False, break_on_hyphens=False) for each in paragraphs)
