#!/usr/bin/env python3
"""Store benchmarks' results in docs/run, and make the manual's tables and chart from that run.

Each file replaces the stored one of the same name. docs/performance.md and docs/kernel-times.md
have the commands that measure them.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from bench import chart
from figures import engine_tables, kernel_tables
from figures.table import Table, filled

ROOT = Path(__file__).resolve().parents[1]
RUN = ROOT / "docs" / "run"
PAGES = [ROOT / "README.md", ROOT / "docs" / "performance.md", ROOT / "docs" / "kernel-times.md"]
FILES = [
    f"{name}.json"
    for name in ("kernels", "shards", "host", "cpu", "transformers", *engine_tables.BENCHES)
]


def stored() -> dict[str, Any]:
    return {path.stem: json.loads(path.read_text()) for path in RUN.glob("*.json")}


def tables(run: dict[str, Any]) -> dict[str, Table]:
    return kernel_tables.tables(run) | engine_tables.tables(run)


def _store(path: Path) -> None:
    results = json.loads(path.read_text())
    if path.stem in engine_tables.BENCHES:
        results = engine_tables.condensed(results)
    rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.5g}"))
    (RUN / path.name).write_text(json.dumps(rounded) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="written by a benchmark's --json")
    files = parser.parse_args().files
    if unknown := [path for path in files if path.name not in FILES]:
        parser.error(f"{unknown[0]} has to be named one of {', '.join(FILES)}")
    for path in files:
        _store(path)
    made = tables(run := stored())
    for page in PAGES:
        page.write_text(filled(page.read_text(), made))
    chart.draw(run["kernels"], ROOT / "docs" / "speed.svg")


if __name__ == "__main__":
    main()
