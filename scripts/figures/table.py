"""A table, and its place in a page."""

import re
from collections.abc import Iterable, Mapping

Table = list[dict[str, str]]  # each line's cells, by their titles

_PLACE = re.compile(r"(<!-- table: (.+) -->\n)(?:\|.*\n)*")


def markdown(table: Table) -> str:
    titles = list({title: None for line in table for title in line})
    cells = [titles, *([line.get(title, "") for title in titles] for line in table)]
    head, *body = (f"| {' | '.join(line)} |\n" for line in cells)
    return "".join([head, "|---" * len(titles) + "|\n", *body])


def filled(page: str, tables: Mapping[str, Table]) -> str:
    """Put each table under the comment that names it."""
    return _PLACE.sub(lambda place: place[1] + markdown(tables[place[2]]), page)


def slashed(values: Iterable[float], form: str = ".1f") -> str:
    return " / ".join(format(value, form) for value in values)
