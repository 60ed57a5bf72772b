#!/usr/bin/env python3
"""Time specdec_jit beside whichever peers are installed, on one GPU and the same inputs.

docs/kernel-times.md has the method.
"""

import argparse
import json
import re
import statistics
import sys
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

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
from bench.harness import DEVICE, Case, rest, time_us

FIGURES = {"tokens": "{:.2f} tok", "error": "{:.0e}", "mean": "mean {:.3g}"}
# The "tree q" rows are left out, as they stand against plain torch.
SUMMARIES = {
    "chains and trees": "chain|tree [^q]",
    "served": "served",
    "all verification": "chain|served|flat|tied|tree [^q]",
    "softmax": "softmax",
    "adapters": "swap",
}


def measure(case: Case, skip_peers: bool, bytes_per_us: float) -> dict[str, Any]:
    row: dict[str, Any] = {"us": {}, "failed": {}}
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


def describe(row: dict[str, Any]) -> str:
    cells = [f"floor {row['floor']:.1f}"] if "floor" in row else []
    for name, us in row["us"].items():
        notes = (
            form.format(row[figure][name]) for figure, form in FIGURES.items() if figure in row
        )
        cells.append(f"{name} {us:.1f} ({', '.join(notes)})")
    if "speedup" in row:
        cells.append(f"=> {row['speedup']:.2f}x the fastest peer")
    return " | ".join(cells)


def summarise(rows: dict[str, dict[str, Any]]) -> Iterator[str]:
    for title, pattern in SUMMARIES.items():
        chosen = [row for name, row in rows.items() if re.match(pattern, name)]
        if speedups := [row["speedup"] for row in chosen if "speedup" in row]:
            mean, worst = statistics.geometric_mean(speedups), min(speedups)
            yield f"{title}, {len(speedups)} cases: geometric mean {mean:.2f}x, worst {worst:.2f}x"
        if incomplete := sum(bool(row["failed"]) for row in chosen):
            yield f"    but in {incomplete} of them a peer did not run"


def copy_bytes_per_us() -> float:
    big = torch.randn(1 << 28, device=DEVICE)
    return 2 * big.nbytes / time_us([big.neg])[0]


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
        for name, ours, torchs in cpu.times():
            print(f"{name:32} ours {ours:.2f} ms | torch {torchs:.2f} ms | {ours / torchs:.2f}")
        return
    if not torch.cuda.is_available():
        sys.exit("The benchmark needs a CUDA GPU.")
    if args.host:
        for name, us in host.times():
            print(f"{name:32} {us:.1f} microseconds")
        return

    device, bytes_per_us = torch.cuda.get_device_name(), copy_bytes_per_us()
    print(f"{device}, copy {bytes_per_us / 1e6:.2f} TB/s, microseconds per call", flush=True)
    if args.sweep or args.schedules:
        (sweep if args.sweep else schedules).report(args.only, args.json)
        return
    if args.shards:
        shards.report()
        return
    rows: dict[str, dict[str, Any]] = {}
    reported: set[tuple[str, str]] = set()
    groups = softmax, chains, trees, options, whole_requests, corners, proposals, heads, adapters
    for name, make in chain.from_iterable(group.cases() for group in groups):
        if not re.search(args.only, name):
            continue
        torch.manual_seed(0)
        row = rows[name] = measure(make(), args.skip_peers, bytes_per_us)
        torch.cuda.empty_cache()
        print(f"{name:32} {describe(row)}", flush=True)
        for peer, reason in row["failed"].items() - reported:
            reported.add((peer, reason))
            print(f"    {peer} did not run: {reason}")
        if args.json:
            args.json.write_text(json.dumps({"device": device, "cases": rows}, indent=1))
    print(*summarise(rows), sep="\n")


if __name__ == "__main__":
    main()
