"""`model.generate` with our loop, on small random models, against its own."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import oracle
from helpers import NAN, follows
from odd_values import UNUSABLE

hf = pytest.importorskip("transformers")
from specdec_jit.compat._generate import config  # noqa: E402
from specdec_jit.compat.transformers import speculate  # noqa: E402
from tiny_models import PROMPTS, model, pair  # noqa: E402


def generate(target, draft=None, prompts=PROMPTS, **more):
    ids = torch.as_tensor(prompts)
    ours = {"custom_generate": speculate, "draft_model": draft} if draft else {}
    more = {"attention_mask": (ids != 0).long(), "max_new_tokens": 24, **ours, **more}
    return target.generate(ids, **more)


@settings(max_examples=25)
@given(
    kind=st.sampled_from(["gpt2", "llama", "qwen2"]),
    attention=st.sampled_from(["sdpa", "eager"]),
    drafts=st.sampled_from([0, 1, 5, (3, 2), (12, 1), (1, 2, 2)]),
    eos=st.sampled_from([None, 4, [5, 6]]),
    count=st.sampled_from([1, 2, 24]),
    prompts=st.sampled_from([PROMPTS, [[7]]]),
)
def test_greedy_text_is_unchanged(device, kind, attention, drafts, eos, count, prompts):
    target, draft = pair(kind, attention=attention)
    more = {"prompts": prompts, "eos_token_id": eos, "max_new_tokens": count}
    assert torch.equal(generate(target, draft, drafts=drafts, **more), generate(target, **more))


def test_numpy_scalars_and_odd_seeds(device):
    target, draft = pair()

    def text(drafts, seed):
        return generate(target, draft, drafts=drafts, seed=seed, do_sample=True)

    assert torch.equal(text(np.int64(3), np.int32(7)), text(3, 7))
    assert torch.equal(text(np.array([2, 2]), 7), text((2, 2), 7))
    for form in ("fake", "sparse", "freed at an offset"):
        with pytest.raises(TypeError, match="seed"):
            text(3, UNUSABLE[form](torch.arange(3)))


@pytest.mark.parametrize("drafts", [3, (2, 2, 2)])
def test_a_perfect_drafter_is_never_rejected(device, drafts):
    target, steps = model("llama"), []
    text = generate(target, target, drafts=drafts, on_step=steps.append)
    assert torch.equal(torch.cat([step.tokens[:, :4] for step in steps], 1), text[:, 4:])
    with torch.no_grad():
        expected = target(text[1:2]).logits[0, 3:-1].log_softmax(-1).gather(1, text[1, 4:, None])
    logprobs = torch.cat([step.logprobs[1, :4] for step in steps])
    torch.testing.assert_close(logprobs, expected[:, 0], atol=1e-3, rtol=0)


@pytest.mark.parametrize("drafts", [4, (2, 3)])
@pytest.mark.parametrize(
    "option",
    [
        {"repetition_penalty": 1.8, "bad_words_ids": [[3, 4]]},
        {"no_repeat_ngram_size": 3},
        {"encoder_repetition_penalty": 2.0},
        {"min_new_tokens": 9, "eos_token_id": list(range(1, 8)), "suppress_tokens": [9]},
        {"forced_eos_token_id": 9, "suppress_tokens": [2, 3], "renormalize_logits": True},
    ],
    ids=lambda option: next(iter(option)),
)
def test_other_processors_see_each_nodes_own_text(device, drafts, option):
    target, draft = pair()
    assert torch.equal(generate(target, draft, drafts=drafts, **option), generate(target, **option))


@pytest.mark.parametrize("drafts", [4, (2, 3)])
@pytest.mark.parametrize("ignored", [None, 0, 3, 7])
def test_the_penalty_and_the_minimum_length_are_in_the_launch(device, monkeypatch, drafts, ignored):
    """Except for a penalty that also ignores some of the output."""
    runs, process = [], config.process
    monkeypatch.setattr(config, "process", lambda *args: runs.append(1) or process(*args))
    target, draft = pair()
    options = {"repetition_penalty": 1.8, "min_new_tokens": 9, "eos_token_id": [1, 2, 5, 7, 9]}
    if ignored is not None:
        options = {"logits_processor": [hf.RepetitionPenaltyLogitsProcessor(3.0, ignored)]}
    text = generate(target, draft, drafts=drafts, **options)
    assert torch.equal(text, generate(target, **options)) and bool(runs) == (ignored == 7)


def test_a_criterion_of_ones_own_cuts_inside_a_step(device):
    def adds_up(ids, scores):
        return ids[:, 4:].sum(1) > torch.tensor([20, 50, 9])

    target, steps = model(), []
    more = {"stopping_criteria": [adds_up], "eos_token_id": 99}
    text = generate(target, target, drafts=6, on_step=steps.append, **more)
    assert torch.equal(text, generate(target, **more))
    assert torch.equal(sum(step.tokens.clamp(min=0).sum(1) for step in steps), text[:, 4:].sum(1))


@pytest.mark.parametrize(
    ("ours", "filters"),
    [
        ({"drafts": 2, "rule": "token", "keep": 2}, {"temperature": 1.5, "top_k": 3}),
        ({"keep": 3}, {"temperature": 1.5}),
        ({"keep": 0, "rule": "token"}, {"temperature": 1.5}),
        ({"drafts": 2}, {"temperature": 2.0, "top_p": 0.85, "min_p": 0.1}),
        ({"drafts": (2, 2), "drafting": "mixed", "keep": 3}, {"temperature": 1.5}),
        ({"drafts": (3, 2)}, {"temperature": 1.5, "top_k": 2}),
        ({"drafts": (2, 2), "keep": 0}, {"temperature": 1.5}),
        ({"drafts": (2, 1), "drafting": None}, {"temperature": 1.5, "epsilon_cutoff": 1e-9}),
    ],
)
def test_sampled_texts_follow_the_target(device, ours, filters):
    with torch.device("cpu"):
        target, draft = (m.to(device) for m in pair(vocab_size=4))
    more = {"do_sample": True, "max_new_tokens": 4, "num_return_sequences": 12_000}
    steps = []
    new = generate(target, draft, [[1, 2]], **more, **ours, **filters, on_step=steps.append)[:, 2:]
    assert (steps[0].tokens[:, 1] >= 0).any()
    texts = torch.cartesian_prod(*[torch.arange(4)] * 4)
    with torch.no_grad():
        ids = torch.cat([torch.tensor([1, 2]).expand(256, 2), texts], 1)
        logits = target(ids, attention_mask=torch.ones_like(ids)).logits[:, 1:-1]
    filters = {name: value for name, value in filters.items() if name != "epsilon_cutoff"}
    for temperature, is_right in ((filters["temperature"], True), (1.2, False)):
        laws = oracle.law(logits, **filters | {"temperature": temperature})
        law = laws.gather(2, texts[..., None]).prod(1)
        assert follows((new * 4 ** torch.arange(3, -1, -1)).sum(1), law) == is_right


@pytest.mark.parametrize("drafts", [3, (2, 2, 2)])
def test_the_drafter_follows_the_filters_and_the_penalty(device, drafts):
    """A model that drafts for itself is then never rejected, once its history has been started."""
    target = model("llama")
    options = {"do_sample": True, "temperature": 2.0, "top_k": 3, "repetition_penalty": 1.8}

    def rejects(**more):
        steps = []
        generate(target, target, drafts=drafts, on_step=steps.append, **options, **more)
        return any((step.tokens[:, :4] < 0).any() for step in steps[1:5])

    assert not rejects() and not rejects(seed=1, keep=8) and rejects(keep=0)


def test_seeds(device):
    target, draft = pair()

    def sampled(**more):
        return generate(target, draft, do_sample=True, temperature=3.0, **more).tolist()

    assert sampled() != sampled()
    assert (torch.manual_seed(3), sampled())[1] == (torch.manual_seed(3), sampled())[1]
    # With fixed drafts, speculation does not change a sampled text.
    texts = [sampled(seed=1, drafting=None, drafts=drafts) for drafts in (0, 3, (5, 4, 2))]
    assert texts[0] == texts[1] == texts[2] != sampled(seed=2, drafting=None)
    assert sampled(seed=1) == sampled(seed=1, keep=64) != sampled(seed=1, keep=3)
    seeds = torch.tensor([5, 6, 7])
    assert sampled(seed=seeds)[1] == sampled(seed=seeds[1:2], prompts=PROMPTS[1:2])[0]


@pytest.mark.parametrize("size", [8, 16])
def test_a_drafter_with_other_limits(device, size):
    target = model(max_position_embeddings=28)
    draft = model(vocab_size=size, max_position_embeddings=10)
    result = generate(target, draft, drafts=6, return_dict_in_generate=True)
    assert torch.equal(result.sequences, generate(target))


def test_broken_logits_raise_only_in_the_target(device):
    healthy, broken = pair()
    broken.transformer.ln_f.bias.data.fill_(NAN)
    assert torch.equal(generate(healthy, broken), generate(healthy))
    with pytest.raises(RuntimeError, match="NaN"):
        generate(broken, healthy)


@pytest.mark.parametrize(
    "option",
    [
        {"draft_model": None},
        {"drafts": -1},
        {"drafts": (2, 0)},
        {"drafts": (32, 32)},
        {"drafting": "greedy"},
        {"rule": "best"},
        {"keep": 257},
        {"penalty_alpha": 0.6, "top_k": 4},
        {"dola_layers": "high"},
        {"force_words_ids": [[3]]},
        {"prompt_lookup_num_tokens": 0},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_option_that_cannot_be_honoured_is_named(option):
    with pytest.raises(ValueError, match=f"^{next(iter(option))} "):
        generate(*pair(), **option)
