"""Reads kernels_src/abi, where C++ states what both languages need to know."""

import enum
import re
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds the sources inside the package, and a checkout beside it.
SOURCES = _PACKAGE / "kernels_src"
if not SOURCES.is_dir():
    SOURCES = _PACKAGE.parent / "kernels_src"

_TEXT = re.sub("//.*", "", "".join(f.read_text() for f in sorted(SOURCES.glob("abi/*.h"))))
_ENUMS = dict(re.findall(r"enum (?:class )?(\w+)[^{]*\{([^}]*)\}", _TEXT))
_CONSTANTS = dict(re.findall(r"constexpr int (\w+)(?:\[\])? = ([^;]*);", _TEXT))
_TABLES = dict(re.findall(r"^struct (\w+) \{(.*?)^\};", _TEXT, re.MULTILINE | re.DOTALL))

SETTINGS: list[str] = re.findall(r'ROW\(k\w+, +"(\w+)"', _TEXT)


class Role(enum.Enum):
    """Whose a field's value is, and what the kernel does with it. See ffi/values.h."""

    READ = "Read"
    CONSTANT = "Constant"
    WRITTEN = "Written"
    OWN = "Own"
    MADE = "Made"


def _enumerators(name: str) -> dict[str, int]:
    found = re.findall(r"(k\w+)(?: = (\d+))?", _ENUMS[name])
    return {key: int(value or place) for place, (key, value) in enumerate(found)}


class _Names(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        return constant(name)


_known = _Names({key: value for name in _ENUMS for key, value in _enumerators(name).items()})


def constant(name: str) -> Any:
    """Return an int or an enumerator, or an array as a tuple."""
    if name not in _known:
        _known[name] = eval(f"({_CONSTANTS[name].strip('{}')})", {}, _known)
    return _known[name]


def members(name: str) -> dict[str, int]:
    """Return an enum's values by their names in snake case: `kAnyRow` is "any_row"."""
    return {
        re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key[1:]).lower(): value
        for key, value in _enumerators(name).items()
    }


def fields_of(table: str) -> dict[str, Role]:
    """Return a table's fields in order, with those of the tables that it includes."""
    if table == "Settings":
        return dict.fromkeys(SETTINGS, Role.READ)
    fields: dict[str, Role] = {}
    for kind, name, is_field in re.findall(r"(\w+) (\w+)\{\s*in(,?)", _TABLES[table]):
        fields |= {name: Role(kind)} if is_field else fields_of(kind)
    return fields
