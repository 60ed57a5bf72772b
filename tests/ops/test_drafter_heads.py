"""What both plugins put in place of a drafter's LM head."""

import logging

import pytest
import torch

from helpers import DTYPES, INF, capture, made_up_head
from specdec_jit import DraftHead
from specdec_jit._ops import drafter_heads as heads
from specdec_jit._ops.drafter_heads import Heads, Projection

LOG = logging.getLogger("test")


@pytest.fixture(autouse=True)
def _any_head_pays(monkeypatch):
    monkeypatch.setattr(heads, "LEAST_BYTES", 0)


def projection(size=9001, rows=5, dtype=torch.float32, **changes):
    weight, bias, states = made_up_head(size + 7, 96, rows, dtype)

    def stock(own):
        return torch.nn.functional.linear(own, weight, bias)[:, :size]

    return Projection(states, weight, size, stock, bias)._replace(**changes)


def agrees(rows, use):
    return torch.equal(rows.argmax(-1), use.stock(use.states).argmax(-1))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [9001, 8192])
def test_rows_hold_the_lists_in_the_engines_dtype(device, dtype, size):
    use, own = projection(size, dtype=dtype), Heads(LOG, 9)
    ids, logits = DraftHead(use.weight[:size], use.bias[:size])(use.states, 9)
    expected = torch.full((5, size), -INF).scatter(1, ids.long(), logits).to(dtype)
    assert torch.equal(own.rows(use), expected) and "2-bit copy" in own.work()
    out = torch.zeros_like(expected)
    assert own.rows(use._replace(out=out)) is out and torch.equal(out, expected)
    assert torch.equal(own.best_tokens(use), ids[:, 0])


def test_ranks_gather_only_their_lists(device):
    """The last slice is mostly padding, whose rows would win."""
    whole, sent = projection(2500), {}
    weight = torch.cat([whole.weight[:2500], whole.states.repeat(100, 1) * 9])
    bias = torch.nn.functional.pad(whole.bias[:2500], (0, 500))
    ranks = [Heads(LOG, 64) for _ in range(3)]

    def use_of(rank):
        def gather(own):
            sent[rank] = own
            return torch.cat([sent.get(other, own) for other in range(3)])

        own = {"weight": weight.chunk(3)[rank], "bias": bias.chunk(3)[rank]}
        return whole._replace(**own, rank=rank, gather=gather)

    for rank in (0, 1, 2, 0, 1):
        sent = sent if ranks[rank].work() else {}
        rows = ranks[rank].rows(use_of(rank))
    assert agrees(rows, whole) and ((rows > -INF).sum(-1) == 3 * 64).all()
    assert torch.equal(ranks[1].best_tokens(use_of(1)).long(), rows.argmax(-1))
    assert sent[0].nbytes == 5 * 64 * 8


def test_it_follows_a_weight_that_is_written_behind_its_back(device):
    use, own = projection(), Heads(LOG, 64)
    own.rows(use)
    for _ in range(2):
        use.weight.data.copy_(use.weight.flip(0))
        assert not agrees(own.rows(use), use)
        for _ in range(16):
            own.note_step()
        assert agrees(own.rows(use), use)


def test_an_unchanged_weight_is_not_read_again(monkeypatch):
    use, own = projection(), Heads(LOG, 64)
    use.weight[0] = float("nan")
    own.rows(use)
    monkeypatch.delattr(DraftHead, "refresh")
    for _ in range(50):
        own.note_step()
    assert own.work()


@pytest.mark.parametrize("change", ["bent", "narrower", "small", "batch", "quantised"])
def test_what_it_cannot_serve_is_the_engines(change, monkeypatch, caplog):
    plain, own = projection(rows=80 if change == "batch" else 5), Heads(LOG, 64)
    use = {
        "bent": plain._replace(stock=lambda states: plain.stock(states) * 1.1),
        "narrower": plain._replace(stock=lambda states: plain.stock(states)[:, :100]),
        "quantised": plain._replace(weight=plain.weight.to(torch.float8_e4m3fn)),
    }.get(change, plain)
    if change == "small":
        monkeypatch.setattr(heads, "LEAST_BYTES", plain.weight.nbytes + 1)
    assert torch.equal(own.rows(use), use.stock(use.states))
    assert own.best_tokens(use) is None and own.work() == ""
    assert len(caplog.records) == (change in ("bent", "narrower"))


@pytest.mark.gpu
def test_a_graph_follows_the_weight_too(cuda):
    use, own, late = projection(), Heads(LOG, 64), Heads(LOG, 64)
    own.rows(use)
    graph, (rows, whole) = capture(lambda: (own.rows(use), late.rows(use)))
    use.weight.copy_(use.weight.flip(0))
    for _ in range(16):
        own.note_step()
    graph.replay()
    assert agrees(rows, use) and whole.isfinite().all() and not rows.isfinite().all()
