"""A finding's locations as pieces of source. Locations that lie close together share a piece."""

from dataclasses import dataclass
from typing import NamedTuple

from instep.report import Location


class Row(NamedTuple):
    number: int
    text: str
    locations: list[Location]


@dataclass
class Excerpt:
    locations: list[Location]
    lines: dict[int, str]

    @property
    def rows(self) -> list[Row]:
        rows = [
            Row(number, text, [each for each in self.locations if each.line == number])
            for number, text in sorted(self.lines.items())
        ]
        filled = [index for index, row in enumerate(rows) if row.text.strip() or row.locations]
        return rows[filled[0] : filled[-1] + 1]

    def adjoins(self, other: "Excerpt") -> bool:
        """Two versions of a file have the same path, and must stay apart."""
        shared = self.lines.keys() & other.lines.keys()
        agree = all(self.lines[number] == other.lines[number] for number in shared)
        return self.locations[0].file == other.locations[0].file and bool(shared) and agree


def of(locations: list[Location]) -> list[Excerpt]:
    """The first holds the blamed line."""
    excerpts: list[Excerpt] = []
    for each in locations:
        new = Excerpt([each], dict(enumerate([*each.before, each.source, *each.after], each.line - len(each.before))))
        if near := next((old for old in excerpts if old.adjoins(new)), None):
            near.locations.append(each)
            near.lines |= new.lines
        else:
            excerpts.append(new)
    return excerpts
