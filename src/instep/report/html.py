"""A report as one page that needs no network and runs no script."""

import re
from functools import cache
from pathlib import Path

import jinja2
from markupsafe import Markup, escape

from instep.report import Location, Report, catalogue, excerpts, phrases, pictures
from instep.report.text import not_applicable, open_questions, passes, plain, verdict

_CALL = r"(?<![\w/.])(?:\w+ = )?(?:instep|torch|dist|nn)(?:\.\w+(?:\([^()\n]{0,120}\))?)+"
_CODE = re.compile(rf"(`[^`\n]+`|{_CALL})")
_POWER = re.compile(r"\b\d(?:\.\d+)?e-\d+\b")


def write(report: Report, path: Path) -> None:
    path.write_text(page(report), "utf-8")


def page(report: Report) -> str:
    return _template().render(report=report, verdict=verdict(report), catalogue=catalogue.entries(), pictures=pictures)


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("page")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: "\n".join(map(plain, value.split("\n"))) if type(value) is str else value,
    )
    environment.filters.update(
        prose=_prose, ranks=phrases.ranks, pieces=_pieces, excerpts=excerpts.of, open_questions=open_questions
    )
    environment.filters.update(passes=passes, not_applicable=not_applicable)
    return environment.get_template("report.html")


def _prose(text: str) -> Markup:
    """Words between backticks are code, and so are calls of instep and torch. Nothing else in the text is markup."""
    parts = _CODE.split(plain(text))
    return Markup().join(
        Markup("<code>{}</code>").format(part.strip("`")) if i % 2 else _unbroken(part) for i, part in enumerate(parts)
    )


def _unbroken(text: str) -> Markup:
    """A browser would break 2.4e-01 at its hyphen."""
    return Markup(_POWER.sub(r'<span class="number">\g<0></span>', str(escape(text))))


def _pieces(location: Location) -> tuple[str, str, str]:
    start, end = location.span
    return location.source[:start], location.source[start:end], location.source[end:]
