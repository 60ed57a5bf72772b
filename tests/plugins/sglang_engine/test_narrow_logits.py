"""The plugin reads the target's logits as the head gives them, and SGLang's code gets float32."""

from types import SimpleNamespace as Fields
from unittest import mock

import pytest
import torch
from sglang.srt.layers.logits_processor import LogitsMetadata
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from steps import Step
from test_accepts import made, random_requests
from test_draft_heads import SIZE, model
from test_startup import start

from helpers import made_up_head, pack
from specdec_jit._plugins.sglang.port import names

MANY_BIASES = {"logit_bias": dict.fromkeys(range(4097), -0.3), "presence_penalty": 0.3}


def logits_in(mode, target):
    weight, _, states = made_up_head(SIZE, 64, 4, torch.bfloat16)
    metadata = LogitsMetadata(mode, next_token_logits_buffer=(buffer := torch.zeros(4, SIZE)))
    logits = target.logits_processor._get_logits(states, Fields(weight=weight), metadata)
    assert logits.data_ptr() == buffer.data_ptr() and torch.equal(logits, states @ weight.T)
    return logits.dtype


def test_only_a_verification_keeps_the_heads_dtype(plugin, server, hopper):
    start(hopper, model=(target := model()))
    assert logits_in(ForwardMode.TARGET_VERIFY, target) == plugin.narrow_dtype == torch.bfloat16
    assert logits_in(ForwardMode.DECODE, target) == torch.float32


@pytest.mark.parametrize("reason", ["dflash", "dense q", "graphs", "untested"])
def test_they_stay_wide_if_a_step_could_miss_the_hooks(reason, plugin, server, hopper, monkeypatch):
    server(speculative_use_rejection_sampling=reason == "dense q")
    if reason == "graphs":
        monkeypatch.setenv("SGLANG_ENABLE_EAGLE_POST_VERIFY_CUDA_GRAPH", "1")
    if reason == "untested":
        monkeypatch.setattr(names.SGLANG, "is_tested", lambda: False)
        monkeypatch.setattr("specdec_jit._plugins.sglang.trial.compare", mock.Mock())
    start(hopper, "dflash" if reason == "dflash" else "chain", model=(target := model()))
    assert plugin.is_active and logits_in(ForwardMode.TARGET_VERIFY, target) == torch.float32


@pytest.mark.parametrize("kind", ["chain", "tree"])
@pytest.mark.parametrize(
    ("more", "logprobs", "is_widened"),
    [
        ({}, None, False),
        ({}, {"tops": [2] * 9}, False),
        ({}, {"chosen_ids": [3]}, True),
        (MANY_BIASES, None, True),
    ],
)
def test_a_step_has_the_results_of_float32(kind, more, logprobs, is_widened, plugin, server):
    settings = [own | {"top_k": 5} for own in random_requests(8, with_bias=True)] + [more]
    _, logits, tokens, parents = made(kind, server, settings, size=4200)
    mask, plugin.narrow_dtype, outcomes = pack(torch.rand(9, 5, 4200) < 0.8), torch.bfloat16, []
    for dtype in (torch.float32, torch.bfloat16):
        step = Step(kind, logits.bfloat16().to(dtype), tokens, settings, parents, mask=mask)
        if logprobs is not None:
            step.ask_for_logprobs(**logprobs)
        torch.manual_seed(1)
        text = step.run()
        plugin.commit(mock.Mock(), step.step, step.accept, logits_output=step.output)
        outcomes.append(
            (text, step.output.next_token_logits.float(), step.output.next_token_logprobs)
        )
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)
    assert (step.output.next_token_logits.dtype == torch.float32) == is_widened


@pytest.mark.parametrize("settings", [{}, {"logit_bias": {3: 0.3}}])
@pytest.mark.parametrize("is_active", [True, False])
def test_sglangs_own_accept_gets_float32(settings, is_active, plugin, server):
    plugin.narrow_dtype, plugin.is_active, stock = torch.bfloat16, is_active, mock.Mock()
    step = Step("dflash", torch.zeros(1, 2, 8).bfloat16(), torch.zeros(1, 2).long(), [settings])
    step.run_stages()
    given = {"candidates": step.tokens, "sampling_info": step.info, "threshold_acc": 0.5}
    plugin.accept(names.DFLASH, stock, next_token_logits=step.logits, **given)
    logits = stock.call_args.kwargs["next_token_logits"]
    assert logits is step.output.next_token_logits and logits.dtype == torch.float32
    assert logits[:, 3].tolist() == pytest.approx([0.3 * bool(settings)] * 2)


def test_sglangs_own_log_probabilities_get_float32(plugin, server):
    plugin.narrow_dtype = torch.bfloat16
    step = Step("chain", torch.zeros(1, 2, 8).bfloat16(), torch.zeros(1, 2).long(), [{}])
    step.ask_for_logprobs(chosen_ids=[3]).run()
    assert step.output.next_token_logits.dtype == torch.bfloat16
    plugin.commit(mock.Mock(), step.step, step.accept, logits_output=step.output)
    assert step.output.next_token_logits.dtype == torch.float32
