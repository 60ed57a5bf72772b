"""Processors and criteria that `generate` does not know see just the calls of plain `generate`."""

import re
import sys
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import oracle
from helpers import NAN, follows

hf = pytest.importorskip("transformers")
from specdec_jit.compat import transformers as ours  # noqa: E402
from specdec_jit.compat._generate import config  # noqa: E402
from tiny_models import PROMPTS, UNUSUAL, Recorder, inputs, model, pair  # noqa: E402

LOOKUP = {"prompt_lookup_num_tokens": 5}


class Budget(list):
    """Forces token 7 at its tenth call, and notes all that it is shown."""

    def __call__(self, ids, scores):
        self.append((ids, scores.clone()))
        return scores + 1e4 * (torch.arange(scores.shape[1]) == 7) * (len(self) == 10)


class Countdown(list):
    """Ends the first text at its ninth call, and each further one two calls later."""

    def __call__(self, ids, scores):
        self.append((ids, len(scores or ())))
        return len(self) >= 9 + 2 * torch.arange(len(ids))


def observed(generate, own, **more):
    """All that a caller and its processor, criterion and streamer get to see."""
    budget, countdown, streamer = Budget(), Countdown(), Recorder()
    more |= {"logits_processor": [budget] * ("processor" in own), "streamer": streamer}
    more |= {"stopping_criteria": [countdown] * ("criterion" in own)}
    result = dict(generate(**inputs(**more), return_dict_in_generate=True))
    cached = result.pop("cache", None) or result.pop("past_key_values")
    held = [layer.get_seq_length() for layer in cached.layers if hasattr(layer, "keys")]
    return [result, [*budget], [*countdown], held], streamer


@settings(max_examples=80)
@given(
    kind=st.sampled_from(["gpt2", "llama", *UNUSUAL]),
    own=st.sets(st.sampled_from(["processor", "criterion"])),
    outputs=st.sets(st.sampled_from(["output_scores", "output_logits"])),
    drafts=st.sampled_from([{"drafts": 4}, {"drafts": (2, 2)}, {}, LOOKUP]),
    prompts=st.sampled_from([PROMPTS, [[7]], [[5, 6, 5, 6, 2, 5, 6]]]),
    eos=st.sampled_from([None, 4, [5, 7]]),
    known=st.sampled_from(
        [{}, {"repetition_penalty": 1.5, "min_new_tokens": 5}, {"no_repeat_ngram_size": 4}]
    ),
)
def test_nothing_differs_from_plain_generate(
    device, kind, own, outputs, drafts, prompts, eos, known
):
    target, draft = pair(kind, **UNUSUAL.get(kind, {}))
    more = {"prompts": prompts, "eos_token_id": eos, "max_new_tokens": 14}
    more |= known | dict.fromkeys(outputs, True)
    expected, streamed = observed(target.generate, own, **more)
    seen, streamer = observed(
        lambda **all_: ours.generate(target, **all_, **drafts, assistant_model=draft), own, **more
    )
    torch.testing.assert_close(seen, expected, atol=2e-3, rtol=1e-3)
    assert streamer == streamed


def test_showing_drafts_to_them_would_be_noticed(monkeypatch):
    monkeypatch.setattr(config, "unknown", lambda *all_: None)
    target, draft = pair()
    generate = partial(ours.generate, target, draft_model=draft, drafts=4)
    for own in ("processor", "criterion"):
        both = (observed(way, own, eos_token_id=99)[0] for way in (generate, target.generate))
        with pytest.raises(AssertionError):
            torch.testing.assert_close(*both, atol=2e-3, rtol=1e-3)


def test_a_budget_and_a_count_fall_on_their_tokens(device):
    target, steps = model("llama"), []
    own = {"assistant_model": target, "drafts": 3, "on_step": steps.append}
    assert ours.generate(target, **inputs([[3]]), **own, logits_processor=[Budget()])[0, 10] == 7
    assert len(steps) <= 8
    steps.clear()
    text = ours.generate(target, **inputs([[3]]), **own, stopping_criteria=[Countdown()])
    assert [step.tokens.shape[1] for step in steps] == [1, 4, 4]
    assert torch.equal(torch.cat([step.tokens for step in steps], 1), text[:, 1:])


@pytest.mark.parametrize("processors", [[], [lambda ids, scores: scores]], ids=["known", "own"])
def test_a_given_length_criterion_replaces_the_usual_one(processors):
    target, draft = pair()
    more = inputs(stopping_criteria=[hf.MaxLengthCriteria(40)], logits_processor=processors)
    assert torch.equal(ours.generate(target, **more, draft_model=draft), target.generate(**more))


def test_a_subclass_of_a_known_processor_is_not_known():
    class TopKLogitsWarper(hf.TopKLogitsWarper):
        pass

    assert config.unknown([hf.TopKLogitsWarper(3)], [hf.MaxLengthCriteria(3)]) is None
    assert config.unknown([TopKLogitsWarper(3)], []) == "TopKLogitsWarper"
    assert all(hasattr(hf.generation, name) for name in config._STATELESS)


def test_a_trie_is_asked_only_about_its_own_prefixes(device):
    trie = {(): [2, 3], (2,): [5, 6], (3,): [5], (2, 5): [9], (2, 6): [9], (3, 5): [9]}
    target, draft = pair()
    more = inputs(
        eos_token_id=9, prefix_allowed_tokens_fn=lambda _, ids: trie[tuple(ids[4:].tolist())]
    )
    text = ours.generate(target, **more, assistant_model=draft, drafts=3)
    assert torch.equal(text, target.generate(**more)) and text.shape == (3, 7)


def test_transformers_own_processors_that_keep_state(device):
    target, draft = pair("llama")
    more = inputs([[3, 1, 2]], guidance_scale=3.0)
    assert torch.equal(ours.generate(target, **more, draft_model=draft), target.generate(**more))
    more = inputs([[3, 1, 2]], do_sample=True, output_scores=True, return_dict_in_generate=True)
    more["watermarking_config"] = hf.SynthIDTextWatermarkingConfig(3, [4, 9, 11])
    result = ours.generate(target, **more, draft_model=draft, drafts=3)
    # The watermark is the last processor, so plain `generate` is led along our text by its draws.
    tokens = iter(result.sequences[:, 3:].T)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "multinomial", lambda *_, **__: next(tokens)[:, None])
        expected = target.generate(**more)
    torch.testing.assert_close(result.scores, expected.scores, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("library", ["outlines_core", "llguidance", "lm-format-enforcer"])
@pytest.mark.parametrize("samples", [False, True], ids=["greedy", "sampled"])
def test_libraries_for_structured_output(tokenizer, library, samples, monkeypatch):
    target, draft = pair(vocab_size=260, eos_token_id=256)
    pattern = "[0-9]{8}"

    def constraint():
        if library != "lm-format-enforcer":
            outlines = pytest.importorskip("outlines")
            wrapped = outlines.from_transformers(target, tokenizer)
            made = outlines.Generator(wrapped, outlines.types.Regex(pattern), backend=library)
            return {"logits_processor": [made.logits_processor]}
        # It imports a class from where transformers 4 had it.
        base = hf.tokenization_utils_base
        monkeypatch.setitem(sys.modules, "transformers.tokenization_utils", base)
        parser = pytest.importorskip("lmformatenforcer").RegexParser(pattern)
        glue = pytest.importorskip("lmformatenforcer.integrations.transformers")
        allowed = glue.build_transformers_prefix_allowed_tokens_fn(tokenizer, parser)
        return {"prefix_allowed_tokens_fn": allowed}

    more = inputs(
        [tokenizer.encode("12345678 1"), tokenizer.encode("1111111111")], do_sample=samples
    )
    for own in (LOOKUP, {"assistant_model": draft, "drafts": 3}):
        with torch.compiler.set_stance("force_eager"):
            text = ours.generate(target, **more, **constraint(), **own)
            assert samples or torch.equal(text, target.generate(**more, **constraint()))
        assert all(re.fullmatch(pattern + "<end>", t) for t in tokenizer.batch_decode(text[:, 10:]))


def halved(ids, scores):
    return scores / 2


def test_sampled_texts_follow_the_target(device):
    with torch.device("cpu"):
        target, draft = (own.to(device) for own in pair(vocab_size=4))
    more = {"do_sample": True, "top_k": 3, "logits_processor": [halved], "max_new_tokens": 3}
    new = ours.generate(target, **inputs([[1, 2]] * 6000, **more), assistant_model=draft)[:, 2:]
    texts = torch.cartesian_prod(*[torch.arange(4)] * 3)
    with torch.no_grad():
        logits = target(torch.cat([torch.tensor([1, 2]).expand(64, 2), texts], 1)).logits[:, 1:-1]
    for temperature in (2.0, 1.5):
        law = oracle.law(logits, temperature, top_k=3).gather(2, texts[..., None]).prod(1)
        assert follows((new * torch.tensor([16, 4, 1])).sum(1), law) == (temperature == 2)


def test_neither_drafts_nor_other_texts_change_a_seeded_text(device):
    """So the law above, of a batch in which hardly a draft stands for all, holds for one text."""
    (target, draft), steps = pair("llama"), []
    more = {"do_sample": True, "temperature": 3.0, "top_k": 5, "seed": torch.tensor([4, 5, 6])}
    expected = ours.generate(target, **inputs(**more))
    more["logits_processor"] = [lambda ids, scores: scores]
    scores = {"output_scores": True, "return_dict_in_generate": True}
    assert torch.equal(ours.generate(target, **inputs(**more), **LOOKUP), expected)
    texts = (ours.generate(target, **inputs(**more), **scores, **own)[0] for own in ({}, LOOKUP))
    assert torch.equal(*texts)
    alone = inputs([[1]], **more | {"seed": torch.tensor([4])}, drafts=3)
    assert torch.equal(ours.generate(target, **alone, draft_model=draft)[0], expected[0, 3:])
    own = {"draft_model": target, "drafts": 3}
    assert torch.equal(ours.generate(target, **inputs(**more), **own), expected)
    ours.generate(target, **inputs(**more | {"top_k": 0}), **own, on_step=steps.append)
    assert len(steps) == 7  # as the drafts share the target's random numbers


def test_broken_scores_raise_only_for_a_text_that_goes_on(device):
    def breaks_first(ids, scores):
        scores[0] = NAN if ids.shape[1] > 4 else torch.arange(11) * (torch.arange(11) == 9)
        return scores

    target, more = model(), inputs(logits_processor=[breaks_first], **LOOKUP)
    assert ours.generate(target, **more, eos_token_id=9)[0, 4:6].tolist() == [9, 0]
    with pytest.raises(RuntimeError, match="NaN"):
        ours.generate(target, **more)
