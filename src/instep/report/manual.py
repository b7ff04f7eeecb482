"""The catalogue, as `instep explain` prints it and as the docs have it."""

from collections.abc import Iterable
from itertools import groupby
from textwrap import dedent, fill, indent

from instep.report.catalogue import FRAMEWORKS, CatalogueEntry

_PREFACE = """# Findings

Each finding has a kind and a slug, shown as `error[kind/slug]`. `instep explain SLUG` prints its section of this page.
To accept a finding that you intend, see [ignores](ci.md#accepting-a-finding).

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
    parts = [_PREFACE.rstrip()]
    for kind, group in groupby(entries, lambda entry: entry.kind):
        members = list(group)
        rows = (f"| [`{each.slug}`](#{each.slug}) | {each.title.replace('|', '&#124;')} |" for each in members)
        parts += [f"## {kind}", "\n".join(["| Slug | Meaning |", "|---|---|", *rows])]
        for entry in members:
            parts += [f"### {entry.slug}", _prose(entry.cause), f"```python\n{_code(entry)}\n```"]
            parts.append(_prose(f"**Fix:** {entry.fix}"))
            parts += [_prose(f"**With {FRAMEWORKS[name]}:** {fix}") for name, fix in entry.fixes.items()]
    return "\n\n".join(parts) + "\n"


def _code(entry: CatalogueEntry) -> str:
    return dedent(entry.example).strip("\n")


def _prose(text: str) -> str:
    paragraphs = (" ".join(paragraph.split()) for paragraph in text.strip().split("\n\n"))
    return "\n\n".join(fill(each, 100, break_long_words=False, break_on_hyphens=False) for each in paragraphs)
