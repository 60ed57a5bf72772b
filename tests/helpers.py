"""Inputs and checks that several test files use."""

import contextlib
import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import scipy.stats
import torch

from specdec_jit import _kernels

ROOT = Path(__file__).resolve().parents[1]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
INF, NAN = float("inf"), float("nan")
P = [0.5, 0.3, 0.15, 0.05]
Q = [0.1, 0.2, 0.3, 0.4]
TRIALS = 200_000


def repeated(probabilities, *shape):
    """Logits of `shape` whose rows all have this distribution."""
    return torch.tensor(probabilities).log().expand(*shape, len(probabilities))


def follows(outcomes, law):
    """A chi-squared test at the 1e-4 level. An impossible outcome fails it at once."""
    law = torch.as_tensor(law, dtype=torch.float64).flatten().cpu()
    counts = outcomes.flatten().long().bincount(minlength=len(law)).double().cpu()
    if len(counts) > len(law) or counts[law == 0].any():
        return False
    expected = law / law.sum() * counts.sum()
    rare = expected < 5
    seen, wanted = ([*x[~rare].tolist(), x[rare].sum().item()] for x in (counts, expected))
    cells = [(s - w) ** 2 / w for s, w in zip(seen, wanted, strict=True) if w > 0]
    return len(cells) == 1 or scipy.stats.chi2.sf(sum(cells), len(cells) - 1) > 1e-4


def draw(law):
    """One token per row, from torch's sampler."""
    return torch.multinomial(law.reshape(-1, law.shape[-1]), 1).view(law.shape[:-1])


def chains(batch, drafts, size, dtype=torch.float32, sampled=True):
    """Arguments of `verify_chain` for which about half the drafts stand."""
    target = torch.randn(batch, drafts + 1, size) * 2
    target.scatter_(
        2,
        torch.randint(size, (batch, drafts + 1, 4)),
        12 + torch.randn_like(target[..., :1]) * torch.randn(batch, drafts + 1, 4),
    )
    draft = (target[:, :drafts] + torch.randn(batch, drafts, size)).to(dtype)
    return {
        "target_logits": target.to(dtype),
        "draft_tokens": draw(draft.float().softmax(-1)) if sampled else draft.argmax(-1),
        "draft_logits": draft if sampled else None,
        "seed": torch.randint(2**62, (batch,)),
        "offset": torch.randint(2**40, (batch,)),
    }


def each_tensor(arguments, change):
    return {k: change(v) if isinstance(v, torch.Tensor) else v for k, v in arguments.items()}


def fields(result):
    values = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    return {name: value.tolist() for name, value in values.items() if value is not None}


def misaligned(tensor, shift=1, padding=2, fill=NAN):
    """An equal tensor whose rows start at odd addresses, between poisoned padding."""
    size = tensor.shape[-1]
    wider = tensor.new_full((*tensor.shape[:-1], shift + size + padding), fill)
    return wider[..., shift : shift + size].copy_(tensor)


@contextlib.contextmanager
def schedule(module, blocks=0, warps=0, teams=0):
    functions = _kernels.kernels(module, "", torch.empty(0, device="cuda"))
    functions.force_schedule(blocks, warps, teams)
    try:
        yield
    finally:
        functions.force_schedule(0, 0, 0)


def environment(**changes):
    """For a child process that imports this checkout. A value of None removes a variable."""
    path = os.pathsep.join([str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    merged = {**os.environ, "PYTHONPATH": path.rstrip(os.pathsep), **changes}
    return {name: str(value) for name, value in merged.items() if value is not None}


def run_python(*arguments, cwd=None, **changes):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment(**changes),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=1500,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done
