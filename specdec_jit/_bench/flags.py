"""Turns the flags of an engine's `serve` command into the keywords of its Python class."""

import argparse
from typing import Any


def with_flags(
    options: dict[str, Any], parser: argparse.ArgumentParser, needed: list[str], flags: list[str]
) -> dict[str, Any]:
    """The flags override `options`, and extend a dictionary there. The parser needs `needed`."""
    plain, given = (vars(parser.parse_args(needed + own)) for own in ([], flags))
    changed = {name: value for name, value in given.items() if value != plain.get(name)}
    return options | {
        name: options.get(name, {}) | value if isinstance(value, dict) else value
        for name, value in changed.items()
    }
