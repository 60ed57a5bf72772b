"""The tables of what scripts/benchmark.py has measured."""

import re
import statistics
from collections.abc import Callable
from typing import Any

from bench.harness import Row

from .table import Table, slashed

Cases = dict[str, Row]
Cells = Callable[[Row], dict[str, str]]

_PEERS = {
    "flashinfer": "FlashInfer",
    "sglang": "SGLang",
    "sglang+tokenspeed": "SGLang + TokenSpeed",
    "tokenspeed": "TokenSpeed",
    "torch": "torch",
    "vllm": "vLLM",
}
# The "tree q" rows are left out, as they stand against plain torch.
_SUMMARIES = {
    "verification without filters": "(?!.*top-)(chain|served|tree [^q])",
    "of those, the served shapes": "(?!.*top-)served",
    "verification with top-k or top-p": "(chain|served|flat|tied).*top-",
    "softmax": "softmax",
    "adapters, each against the call that it replaces": "swap",
}
_CORNER_OPS = {"verify": "`verify_chain`", "propose": "`propose`", "top 20": "With the top 20"}


def summary(cases: Cases) -> Table:
    lines = []
    for title, pattern in _SUMMARIES.items():
        rows = [row for name, row in cases.items() if re.match(pattern, name)]
        if speedups := [row["speedup"] for row in rows if "speedup" in row]:
            lines.append(
                {
                    "Calls": title,
                    "Cases": str(len(speedups)),
                    "Speed-up, geometric mean": f"{statistics.geometric_mean(speedups):.2f}",
                    "Worst": f"{min(speedups):.2f}",
                }
            )
    return lines


def _listed(cases: Cases, prefix: str, cells: Cells) -> Table:
    """A line for each case with that prefix."""
    found = ((re.fullmatch(f"{prefix}(.*)", name), row) for name, row in cases.items())
    return [{"Case": name[1]} | cells(row) for name, row in found if name]


def _gathered(cases: Cases, pattern: str, cell: Callable[[Row], str]) -> Table:
    """The pattern's groups `line` and `column` say where a case's cell goes."""
    lines: dict[str, dict[str, str]] = {}
    for name, row in cases.items():
        if at := re.fullmatch(pattern, name):
            lines.setdefault(at["line"], {"Case": at["line"]})[at["column"]] = cell(row)
    return list(lines.values())


def _by_batch(cases: Cases, prefix: str, form: str = ".1f") -> Table:
    pattern = rf"{prefix} (?P<line>.*) (?P<column>B=\d+)"
    return _gathered(cases, pattern, lambda row: slashed(row["us"].values(), form))


def _against_peers(row: Row) -> dict[str, str]:
    us, peer = min((us, name) for name, us in row["us"].items() if name != "ours")
    cells = {
        "Ours": f"{row['us']['ours']:.1f}",
        "Fastest peer": f"{us:.1f} ({_PEERS[peer.split()[0]]})",
        "Speed-up": f"{row['speedup']:.2f}",
        "Floor": f"{row['floor']:.1f}",
    }
    if "error" in row:
        return cells | {"Error": f"{row['error']['ours']:.0e}"}
    return cells | {"Tokens": f"{row['tokens']['ours']:.1f}"}


def _times(titles: dict[str, str]) -> Cells:
    """`titles` has the runner of each column."""
    return lambda row: {title: f"{row['us'][runner]:.1f}" for title, runner in titles.items()}


def _sparse(row: Row) -> dict[str, str]:
    times = _times({"Fixed drafts": "ours fixed", "Sparse q": "ours", "Checked": "ours checked"})
    tokens = row["tokens"]["ours fixed"], row["tokens"]["ours"]
    return times(row) | {"Tokens, fixed / sparse": slashed(tokens)}


def _slowdown(row: Row) -> str:
    return f"{row['us']['ours']:.1f} ({row['us']['ours'] / row['us']['ours ordinary']:.1f})"


def _corners(cases: Cases) -> Table:
    pattern = f"corner (?P<column>{'|'.join(_CORNER_OPS)}) (?P<line>.*)"
    return [
        {_CORNER_OPS.get(title, title): cell for title, cell in line.items()}
        for line in _gathered(cases, pattern, _slowdown)
    ]


def _sharded(row: Row) -> dict[str, str]:
    return {
        "kB per rank": slashed((count / 1e3 for count in row["bytes"].values()), ",.1f"),
        "Kernels, µs": slashed(row["us"].values()),
        "Projected for 8 GPUs, µs": slashed(row["projected"].values(), ".0f"),
    }


def tables(run: dict[str, Any]) -> dict[str, Table]:
    cases, host, shards, cpu = (run[own]["cases"] for own in ("kernels", "host", "shards", "cpu"))
    options = {"Bare": "ours", "Stops": "ours with stops", "Bitmask": "ours with a bitmask"}
    options["`logprobs=True`"] = "ours with logprobs"
    whole_requests = {"Bare": "ours bare", "Ours": "ours", "vLLM": "vllm"}
    return {
        "summary": summary(cases),
        **{
            own: _listed(cases, f"{own} ", _against_peers)
            for own in ("chain", "served", "tree", "softmax")
        },
        "hard rows": _listed(cases, "(?=flat|tied)", _against_peers),
        "options": _listed(cases, "options ", _times(options)),
        "whole requests": _listed(cases, "(?=penalties|top-20)", _times(whole_requests)),
        "sparse": _listed(cases, "sparse ", _sparse),
        "propose": _by_batch(cases, "propose"),
        "heads": _by_batch(cases, "head", ".0f"),
        "adapters": _by_batch(cases, "swap"),
        "corners": _corners(cases),
        "shards": _listed(shards, "", _sharded),
        "host": _listed(host, "", lambda row: {"µs": slashed(row["us"].values())}),
        "cpu": _gathered(
            cpu,
            r"(?P<line>.*) (?P<column>\w+)",
            lambda row: slashed(us / 1e3 for us in row["us"].values()),
        ),
    }
