"""A running vLLM that returns the set from which each token was drawn."""

import engines
from engines import has_lists
from test_whole_engine import TOKENS, prompts, runner_of
from vllm import SamplingParams


def test_a_server_that_returns_masks_keeps_the_plugins_drafts(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    llm = engines.start(tmp_path, return_sampling_mask=True, logprobs_mode="processed_logprobs")
    settings = SamplingParams(top_k=3, max_tokens=TOKENS, ignore_eos=True, logprobs=3)
    outputs = llm.generate(prompts(2, 4), settings, use_tqdm=False)
    assert has_lists(runner_of(llm)) and engines.counted(llm, "spec_decode_num_accepted_tokens")
    for (output,) in (own.outputs for own in outputs):
        masks = output.sampling_mask.token_ids
        for token, mask, listed in zip(output.token_ids, masks, output.logprobs, strict=True):
            assert token in mask and set(mask) == listed.keys()
    llm.llm_engine.engine_core.shutdown()
