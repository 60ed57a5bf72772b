"""The drafter's logits come from a `DraftHead`, and the target's never do."""

from types import SimpleNamespace as Fields
from unittest import mock

import pytest
import torch
from sglang.srt.layers.logits_processor import LogitsMetadata, LogitsProcessor
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.speculative.dflash_worker_v2 import _DflashDraftSampler
from test_startup import start

from helpers import INF, made_up_head
from specdec_jit._ops import drafter_heads as heads

SIZE = 3000


@pytest.fixture(autouse=True)
def _any_head_pays(monkeypatch):
    monkeypatch.setattr(heads, "LEAST_BYTES", 0)


def model(softcap=None, scale=None):
    config = Fields(vocab_size=SIZE, final_logit_softcapping=softcap)
    made = torch.nn.Module()
    made.logits_processor = LogitsProcessor(config, skip_all_gather=True, logit_scale=scale)
    return made


def started(device, target, draft, algorithm="EAGLE"):
    """Returns the scheduler, which has yet to capture its graphs."""
    worker = Fields(draft_worker=Fields(draft_runners=[Fields(model=draft)]))
    more = {"draft_worker": worker, "init_all_cuda_graphs": lambda: None}
    return start(device, algorithm=algorithm, model=target, **more)


def logits_of(own, weight, states, buffer=None):
    metadata = LogitsMetadata(ForwardMode.DECODE, next_token_logits_buffer=buffer)
    return own.logits_processor._get_logits(states, Fields(weight=weight), metadata)


@pytest.mark.parametrize("options", [{}, {"softcap": 8.0, "scale": 0.5}])
@pytest.mark.parametrize("algorithm", ["EAGLE", "EAGLE3", "STANDALONE"])
def test_only_the_drafter_gets_lists(algorithm, options, server, hopper, messages, monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setattr("sglang.srt.layers.logits_processor._is_cpu", True)
    target, draft = model(**options), model(**options)
    scheduler = started(hopper, target, draft, algorithm)
    weight, _, states = made_up_head(SIZE + 8, 64, 4)
    whole, buffer = logits_of(target, weight, states), torch.zeros(4, SIZE)
    rows = logits_of(draft, weight, states, buffer)
    assert rows is buffer and whole.isfinite().all() and ((rows > -INF).sum(-1) == 64).all()
    torch.testing.assert_close(rows.max(-1), whole.max(-1))
    scheduler.init_all_cuda_graphs()
    assert "verifies drafts, and drafts from a 2-bit copy of the LM head (0 MiB)" in messages()[0]


@pytest.mark.parametrize("reason", ["keep=0", "shared"])
def test_a_drafter_may_keep_its_whole_head(reason, server, hopper, messages, monkeypatch):
    monkeypatch.setenv("SPECDEC_JIT_DRAFT_KEEP", "0" if reason == "keep=0" else "")
    target = model()
    draft = target if reason == "shared" else model()
    scheduler = started(hopper, target, draft)
    weight, _, states = made_up_head(SIZE, 64, 4)
    assert logits_of(draft, weight, states).isfinite().all()
    scheduler.init_all_cuda_graphs()
    assert messages()[0].endswith("it verifies drafts.")


def test_dflash_gets_the_same_drafts_and_follows_a_reload(plugin, server, hopper):
    weight, _, states = made_up_head(SIZE + 8, 64, 12)
    weight[SIZE:] = states[4:] * 9
    sampler = _DflashDraftSampler(
        weight=weight, block_size=4, num_org=SIZE, org_vocab_start=0, max_bs=3
    )

    def agrees():
        sampler(states)
        return torch.equal(
            sampler.out, (states.view(3, 4, -1)[:, 1:] @ weight[:SIZE].T).argmax(-1).flatten()
        )

    started(hopper, model(), None, "DFLASH")
    assert agrees() and plugin.heads.work()
    weight[:SIZE] = weight[:SIZE].flip(0)
    assert not agrees()
    for _ in range(16):
        plugin.commit(mock.Mock(), mock.MagicMock())
    assert agrees()
