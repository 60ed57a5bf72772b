"""Looks for cliffs: varies one thing at a time, and sees whether time outgrows the bytes needed."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

import specdec_jit

from . import harness as h
from .chains import HARD_ROWS, MODES, pick_drafts

LARGEST_BATCH = 2560
Timed = tuple[Any, float, float]  # a value, its microseconds and its bytes
ROWS = {
    "model": h.model_like_logits,
    "peaked": lambda rows, size: h.model_like_logits(rows, size) * 20,
    **HARD_ROWS,
}


@dataclass(frozen=True)
class Point:
    mode: str
    """One of the chain modes, or "softmax"."""
    batch: int
    vocabulary: int = h.VOCABULARY
    drafts: int = 4
    dtype: str = "bfloat16"
    noise: float = 1.0
    """How badly the drafter sees the target's logits."""
    rows: str = "model"


@lru_cache(maxsize=1)
def _pool(p: Point) -> dict[str, torch.Tensor]:
    """The inputs of `p.batch` requests, of which each call takes some."""
    dtype = getattr(torch, p.dtype)
    if p.mode == "softmax":
        logits = ROWS[p.rows](p.batch, p.vocabulary)
        return {"logits": logits.to(dtype), "out": torch.empty_like(logits)}
    mode = MODES[p.mode]
    target = ROWS[p.rows](p.batch * (p.drafts + 1), p.vocabulary).view(p.batch, p.drafts + 1, -1)
    draft = torch.randn_like(target[:, :-1]).mul_(p.noise).add_(target[:, :-1]).to(dtype)
    pool = {
        "target_logits": target.to(dtype),
        "draft_tokens": pick_drafts(draft, mode).int(),
        "seed": torch.randint(1 << 62, (p.batch,), device=h.DEVICE),
        "offset": h.full(p.batch, 0, torch.int64),
        "temperature": h.full(p.batch, mode.temperature),
    }
    return pool | ({"draft_logits": draft} if mode.sampled else {})


def _call(name: str, inputs: dict[str, Any]) -> torch.Tensor:
    if name == "softmax":
        return specdec_jit.softmax(**inputs, temperature=h.TEMPERATURE, enable_pdl=True)
    mode = MODES[name]
    return specdec_jit.verify_chain(
        **inputs, top_k=mode.top_k, top_p=mode.top_p, rule=mode.rule, enable_pdl=True
    ).num_accepted


def measure(p: Point, pooled: int = 0) -> tuple[float, float]:
    """Return a call's microseconds and the bytes that it needs, from at least `pooled` requests."""
    row_bytes = p.vocabulary * getattr(torch, p.dtype).itemsize
    count = max(2, min(64, h.ROTATED_BYTES // (p.batch * row_bytes)))
    size = max(pooled, count * p.batch)
    made = _pool.cache_info().misses
    pool = _pool(replace(p, batch=size))
    if _pool.cache_info().misses > made and p.batch > 8:  # smaller batches do not feel it
        h.rest()
    starts = (n * p.batch for n in range(count))
    batches = [{k: v[start : start + p.batch] for k, v in pool.items()} for start in starts]
    us, results = h.time_us([partial(_call, p.mode, each) for each in batches], 3, 1)
    if p.mode == "softmax":
        return us, p.batch * (row_bytes + 4 * p.vocabulary)
    return us, MODES[p.mode].rows_needed(torch.cat(results), p.drafts) * p.batch * row_bytes


def _series() -> Iterator[tuple[Point, str, list[Any]]]:
    """A starting point, a name that ends in the field that varies, and its values."""
    ladder = sorted({round(LARGEST_BATCH ** (step / 100)) for step in range(101)})
    sizes = [32000, 32001, 50256, 50257, 65536, 100352, 128256, 128257, 131072, 131080]
    sizes += [151936, 200064, 200067, 262143, 262144]
    drafts = [1, 2, 3, 4, 6, 8, 12, 16]
    for mode in ("softmax", *MODES):
        yield Point(mode, 1), "batch", ladder
        for batch in (1, 8, 64):
            start = Point(mode, batch)
            yield start, "vocabulary", sizes
            yield start, "dtype", ["bfloat16", "float16", "float32"]
            yield start, "rows", list(ROWS)
            if mode != "softmax":
                yield start, "drafts", drafts
                yield replace(start, rows="peaked", noise=0.0), "good drafts", drafts
                yield replace(start, rows="peaked"), "noise", [1000.0, 60.0, 20.0, 6.0, 0.0]
    for mode in ("softmax", "temp"):
        yield Point(mode, 1), "every batch", list(range(1, LARGEST_BATCH + 1))


def steepest(points: list[Timed]) -> tuple[float, Timed, Timed]:
    """The step at which time grows most, over the growth in bytes if those grow."""
    return max((b[1] / a[1] / max(b[2] / a[2], 1), a, b) for a, b in pairwise(points))


def report(only: str, path: Path | None) -> None:
    figures = {}
    for start, varied, values in _series():
        field = varied.split()[-1]
        name = f"{start.mode} by {varied}" + ("" if field == "batch" else f" B={start.batch}")
        if not re.search(only, name):
            continue
        torch.manual_seed(0)
        pooled = 2 * LARGEST_BATCH if field == "batch" else 0
        points = [(v, *measure(replace(start, **{field: v}), pooled)) for v in values]
        excess, a, b = steepest(points)
        print(
            f"{name:34} {excess:.2f}x from {a[0]} ({a[1]:.1f}) to {b[0]} ({b[1]:.1f})", flush=True
        )
        figures[name] = points
        if path:
            path.write_text(json.dumps(figures))
