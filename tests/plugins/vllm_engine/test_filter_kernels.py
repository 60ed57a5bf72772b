"""`convention="vllm"` against vLLM's own min-p, top-k and top-p kernels."""

import pytest
import torch
from platform_setup import DEVICE, HAS_GPU
from vllm.v1.sample.ops import topk_topp_triton
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p
from vllm.v1.worker.gpu.sample.min_p import apply_min_p

from helpers import INF
from rules.test_conventions import FILTERS, ROWS, kept_by_us


def falls_short(scaled, kept, top_k, top_p):
    """The rows in which vLLM's kernel kept less than `top_p` of what min-p and top-k leave, or so
    nearly that share that rounding decides.

    Before 0.36, its searches for a cut give up after 18 steps. Where the rule needs the least
    likely of the tokens that are not masked, a search may never get there, and then drops them.
    """
    probs = scaled.double().softmax(-1)
    left = probs.sort(descending=True).values.cumsum(-1).gather(1, top_k[:, None].long() - 1)
    share = (top_p.double() * (1 + 1e-5)).clamp(max=1 - 1e-9)
    return (probs * kept).sum(-1) < share * left[:, 0]


# Above 64 rows, the older releases take another kernel for top-p.
@pytest.mark.skipif(
    not HAS_GPU and hasattr(topk_topp_triton, "is_supported"), reason="this kernel needs a GPU"
)
@pytest.mark.parametrize("count", [48, 96] if HAS_GPU else [6])
@pytest.mark.parametrize("kind", ["headed", "tied", "normal"])
@pytest.mark.parametrize("settings", FILTERS, ids=str)
def test_vllms_kernels_keep_the_same_tokens(count, kind, settings):
    size = 9000 if HAS_GPU else 500
    with DEVICE:
        rows = torch.stack([ROWS[kind](size) for _ in range(count)]).bfloat16()
        ours = kept_by_us(rows, **settings, convention="vllm")
        top_k = torch.full((count,), settings["top_k"] or size, dtype=torch.int32)
        top_p, min_p = (torch.full((count,), float(settings[name])) for name in ("top_p", "min_p"))
        scaled = rows.float() / settings["temperature"]
        apply_min_p(scaled, torch.arange(count), min_p)
    theirs = apply_top_k_top_p(scaled.clone(), top_k, top_p) > -INF
    same, short = (ours == theirs).all(-1), falls_short(scaled, theirs, top_k, top_p)
    print(f"of {count} rows, {same.sum()} are equal, and in {short.sum()} vLLM's falls short")
    assert same.all() or settings["top_p"] < 1
    assert (theirs.sum(-1) >= ours.sum(-1))[~short].all()
    # Its top-p tells the tied tokens by a probability that it computes again. Where that rounds to
    # another number, it keeps more of them than its rule does, or other ones.
    is_tied = rows == rows.masked_fill(~ours, INF).amin(-1, True)
    assert is_tied[theirs & ~ours].all() and is_tied[ours & ~theirs & ~short[:, None]].all()
    if kind == "tied" and settings["top_k"] == 20:
        assert same.float().mean() > 0.5
        with DEVICE:
            assert (kept_by_us(rows, **settings) == theirs).all(-1).float().mean() < 0.5
