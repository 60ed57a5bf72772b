#!/usr/bin/env python3
"""Time specdec_jit beside whichever peers are installed, on one GPU and the same inputs.

docs/kernel-times.md has the method.
"""

import argparse
import json
import re
import sys
from functools import partial
from itertools import chain
from pathlib import Path

import torch

from bench import (
    adapters,
    chains,
    chart,
    corners,
    cpu,
    heads,
    host,
    options,
    proposals,
    schedules,
    shards,
    softmax,
    sweep,
    trees,
    whole_requests,
)
from bench.harness import DEVICE, Case, Row, Rows, rest, time_us
from figures import kernel_tables
from figures.table import markdown

GROUPS = softmax, chains, trees, options, whole_requests, corners, proposals, heads, adapters
FIGURES = {
    "tokens": "{:.2f} tok",
    "error": "{:.0e}",
    "mean": "mean {:.3g}",
    "bytes": "{} bytes sent",
    "projected": "projected {:.1f}",
}


def measure(case: Case, skip_peers: bool, bytes_per_us: float) -> Row:
    row: Row = {"us": {}, "failed": {}}
    originals = [tensor.clone() for tensor in case.read_only]
    rest()
    for name, run in case.runners.items():
        if skip_peers and not name.startswith("ours"):
            continue
        try:
            row["us"][name], results = time_us([partial(run, each) for each in case.inputs])
        except Exception as error:
            if name.startswith("ours"):
                raise
            row["failed"][name] = f"{type(error).__name__}: {str(error).strip()[-200:]}"
            continue
        if not all(map(torch.equal, case.read_only, originals)):
            raise RuntimeError(f"{name} has changed its inputs")
        figure, value = case.quality(name, results)
        row.setdefault(figure, {})[name] = value
        if name == "ours" and case.needed_bytes:
            accepted = results[0] if results[0].is_floating_point() else torch.cat(results)
            row["floor"] = case.needed_bytes(accepted) / bytes_per_us
        del results
    if peers := [us for name, us in row["us"].items() if not name.startswith("ours")]:
        row["speedup"] = min(peers) / row["us"]["ours"]
    return row


def describe(row: Row) -> str:
    cells = [f"floor {row['floor']:.1f}"] if "floor" in row else []
    for name, us in row["us"].items():
        notes = ", ".join(
            form.format(row[own][name]) for own, form in FIGURES.items() if own in row
        )
        cells.append(f"{name} {us:.1f}" + (f" ({notes})" if notes else ""))
    if "speedup" in row:
        cells.append(f"=> {row['speedup']:.2f}x the fastest peer")
    return " | ".join(cells)


def copy_bytes_per_us() -> float:
    big = torch.randn(1 << 28, device=DEVICE)
    return 2 * big.nbytes / time_us([big.neg])[0]


def rows(only: str, skip_peers: bool) -> Rows:
    bytes_per_us = copy_bytes_per_us()
    print(f"A copy moves {bytes_per_us / 1e6:.2f} TB/s.")
    for name, make in chain.from_iterable(group.cases() for group in GROUPS):
        if re.search(only, name):
            torch.manual_seed(0)
            yield name, measure(make(), skip_peers, bytes_per_us)
            torch.cuda.empty_cache()


def report(device: str, measured: Rows, path: Path | None) -> None:
    """Show and store each row as it comes, so that an interrupted run loses none."""
    print(f"{device}, microseconds per call", flush=True)
    cases: dict[str, Row] = {}
    reported: set[tuple[str, str]] = set()
    for name, row in measured:
        cases[name] = row
        print(f"{name:32} {describe(row)}", flush=True)
        for peer, reason in row.get("failed", {}).items() - reported:
            reported.add((peer, reason))
            print(f"    {peer} did not run: {reason}")
        if path:
            path.write_text(json.dumps({"device": device, "cases": cases}, indent=1))
    if summary := kernel_tables.summary(cases):
        print(markdown(summary), end="")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="run the cases that match")
    parser.add_argument("--skip-peers", action="store_true")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    parser.add_argument("--host", action="store_true", help="time eager calls on the host instead")
    parser.add_argument(
        "--cpu", action="store_true", help="time the CPU backend beside torch instead"
    )
    parser.add_argument("--sweep", action="store_true", help="look for cliffs in our times instead")
    parser.add_argument("--schedules", action="store_true", help="try other schedules instead")
    parser.add_argument("--shards", action="store_true", help="time one rank of 8 instead")
    parser.add_argument(
        "--chart", nargs=2, type=Path, metavar=("JSON", "IMAGE"), help="draw an earlier run instead"
    )
    args = parser.parse_args()
    if args.chart:
        chart.draw(json.loads(args.chart[0].read_text()), args.chart[1])
        return
    if args.cpu:
        report("CPU", cpu.rows(), args.json)
        return
    if not torch.cuda.is_available():
        sys.exit("The benchmark needs a CUDA GPU.")
    if args.sweep or args.schedules:
        (sweep if args.sweep else schedules).report(args.only, args.json)
        return
    if args.host or args.shards:
        measured = (host if args.host else shards).rows()
    else:
        measured = rows(args.only, args.skip_peers)
    report(torch.cuda.get_device_name(), measured, args.json)


if __name__ == "__main__":
    main()
