"""`generate` in place of `model.generate`: ordinary models and options give the same text."""

import copy
import functools
import gc
import pickle
import re
import threading
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import oracle
from helpers import follows
from specdec_jit._ops import drafter_heads

hf = pytest.importorskip("transformers")
from specdec_jit.compat import transformers as ours  # noqa: E402
from specdec_jit.compat._generate import config, decoder, head  # noqa: E402
from specdec_jit.compat._generate.lengths import Costs, Length  # noqa: E402
from tiny_models import PROMPTS, SIZES, Recorder, inputs, model, pair  # noqa: E402

LOOKUP = {"prompt_lookup_num_tokens": 5}
WINDOWED = {
    "mistral": {},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"], "head_dim": 8},
    "qwen2": {"use_sliding_window": True, "max_window_layers": 1},
}


def assert_same_text(target, drafter, fresh=lambda target: target, **more):
    """Through both entry points. `drafter` is a model, or our own arguments."""
    own = drafter if isinstance(drafter, dict) else {"assistant_model": drafter, "drafts": 3}
    expected = fresh(target).generate(**inputs(**more))
    assert torch.equal(ours.generate(fresh(target), **inputs(**more), **own), expected)
    assert torch.equal(
        fresh(target).generate(**inputs(**more), **own, custom_generate=ours.speculate), expected
    )
    return expected


def test_the_arguments_are_those_of_generate(device):
    target, draft = pair()
    ids, asked = torch.tensor([[3, 1]]), hf.GenerationConfig(max_new_tokens=9)
    expected = target.generate(ids, asked)
    assert torch.equal(ours.generate(target, ids, asked, assistant_model=draft), expected)
    assert torch.equal(ours.generate(target, ids, asked), expected)
    asked.prompt_lookup_num_tokens = 3
    assert torch.equal(ours.generate(target, inputs=ids, generation_config=asked), expected)


@settings(max_examples=25)
@given(
    kind=st.sampled_from(list(WINDOWED)),
    window=st.sampled_from([2, 3, 7, 26, 40]),
    drafts=st.sampled_from([0, 4, (3, 2)]),
    prompts=st.sampled_from([PROMPTS, [[7, 2, 5, 1, 3]], [[4, 0, 0, 2], [1, 2, 3, 4]]]),
)
def test_sliding_windows(device, kind, window, drafts, prompts):
    target, draft = pair(kind, sliding_window=window, **WINDOWED[kind])
    assert_same_text(target, {"assistant_model": draft, "drafts": drafts}, prompts=prompts)


def test_plain_text_through_a_multimodal_model():
    language = model("gemma3_text", sliding_window=5, **WINDOWED["gemma3_text"]).config
    vision = SIZES | {"intermediate_size": 16, "image_size": 28, "patch_size": 14}
    made = hf.Gemma3Config(text_config=language, vision_config=vision, mm_tokens_per_image=4)
    target = hf.Gemma3ForConditionalGeneration(made).eval()
    assert_same_text(target, target, pad_token_id=0)


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_rotary_frequencies_that_follow_the_length(device, kind):
    rope = {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0}
    if kind == "longrope":
        rope |= {"short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
        rope["original_max_position_embeddings"] = 12
    most = 12 if kind == "dynamic" else 48
    target, draft = pair("llama", rope_parameters=rope, max_position_embeddings=most)
    text = assert_same_text(target, draft, max_new_tokens=9)
    assert_same_text(target, draft, eos_token_id=text[:, 8].tolist())
    assert_same_text(model("llama"), draft)
    for more in ({}, {"eos_token_id": text[0, 8].item()}, {"prompts": [[3, 1, 4, 1, 5] * 3]}):
        # After a long prompt, a dynamic model keeps the frequencies of its last call.
        for processors in ([], [lambda ids, scores: scores]):
            assert_same_text(target, draft, copy.deepcopy, **more, logits_processor=processors)


@pytest.mark.parametrize("kind", ["llama", *WINDOWED])
@pytest.mark.parametrize("prompts", [PROMPTS, [[7, 2]]], ids=["batch", "one"])
def test_a_conversation_continues_from_its_cache(device, kind, prompts):
    window = {"sliding_window": 6, **WINDOWED[kind]} if kind in WINDOWED else {}
    target, draft = pair(kind, **window)

    def converse(*turns):
        given = inputs(prompts, max_new_tokens=9, eos_token_id=[4, 5], return_dict_in_generate=True)
        cache = given["past_key_values"] = hf.DynamicCache(config=target.config)
        for is_ours in turns:
            own = {"assistant_model": draft, "drafts": (2, 2)}
            result = ours.generate(target, **given, **own) if is_ours else target.generate(**given)
            assert [*result.values()][-1] is cache
            assert cache.get_seq_length() == result.sequences.shape[1] - 1
            ids = given["input_ids"] = torch.nn.functional.pad(result.sequences, (0, 2), value=3)
            room = 0, ids.shape[1] - given["attention_mask"].shape[1]
            given["attention_mask"] = torch.nn.functional.pad(
                given["attention_mask"], room, value=1
            )
        return ids.tolist()

    assert (
        converse(True, True, False) == converse(False, True, True) == converse(False, False, False)
    )


def test_a_cache_of_other_texts_is_refused():
    target, draft = pair("llama")
    with torch.no_grad():
        target(torch.tensor([[1, 2]]), past_key_values=(cache := hf.DynamicCache()))
    with pytest.raises(ValueError, match="holds 1 texts"):
        ours.generate(target, **inputs([[1, 2, 3]] * 2), past_key_values=cache, draft_model=draft)


def test_wrapped_models(caplog):
    peft = pytest.importorskip("peft")
    target, draft = pair("llama")

    def adapted(inner, adapter):
        return peft.get_peft_model(copy.deepcopy(inner), adapter).eval()

    lora = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    for wrapped in (torch.compile(draft, backend="eager"), adapted(draft, lora)):
        assert_same_text(target, wrapped, max_new_tokens=6)
    assert_same_text(adapted(target, lora), draft)
    virtual = adapted(draft, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    for judge, drafter in ((target, virtual), (virtual, draft)):
        assert_same_text(judge, drafter, max_new_tokens=6)
        assert "virtual tokens" in caplog.messages.pop()
    with pytest.raises(TypeError, match="draft_model must be a transformers model, got str"):
        ours.generate(target, **inputs(), assistant_model="gpt2")


@pytest.mark.parametrize("pad", [-1, 99])
def test_padding_that_is_no_token(device, pad):
    assert_same_text(*pair(), pad_token_id=pad, repetition_penalty=1.5, no_repeat_ngram_size=4)


@pytest.mark.parametrize("own", [{}, {"drafts": 3}, {"drafts": (2, 2), "keep": 0}, LOOKUP])
def test_a_seeded_text_does_not_depend_on_its_neighbours(device, own):
    target, draft = pair()

    def first_text(prompts):
        more = {"do_sample": True, "temperature": 2.0, "seed": torch.tensor([0, 99])}
        return ours.generate(target, **inputs(prompts), assistant_model=draft, **more, **own)[
            0, -24:
        ]

    assert torch.equal(first_text([[3, 1], [0, 2]]), first_text([[0, 0, 0, 3, 1], [5, 4, 3, 2, 1]]))


def test_stop_strings(tokenizer):
    target, draft = pair(vocab_size=260)
    given = inputs([[40, 41]], tokenizer=tokenizer)
    stop = tokenizer.decode(next(t for t in target.generate(**given)[0, 6:] if t < 94))
    expected = target.generate(**given, stop_strings=[stop])
    assert expected.shape[1] < 26
    assert torch.equal(
        ours.generate(target, **given, stop_strings=stop, assistant_model=draft), expected
    )
    target.generation_config.stop_strings = [stop]
    assert torch.equal(ours.generate(target, **given, **LOOKUP), expected)


@pytest.mark.parametrize("entry", ["generate", "speculate"])
def test_a_streamer_gets_the_same_calls_and_is_always_ended(device, entry):
    target, draft = pair()
    expected, streamed, failed = Recorder(), Recorder(), Recorder()

    def run(**more):
        given = inputs(eos_token_id=[4, 5], assistant_model=draft, drafts=3, **more)
        if entry == "generate":
            return ours.generate(target, **given)
        return target.generate(**given, custom_generate=ours.speculate)

    target.generate(**inputs(eos_token_id=[4, 5]), streamer=expected)
    run(streamer=streamed)
    assert streamed == expected
    with pytest.raises(ValueError, match="rule"):
        run(streamer=failed, rule="best")
    assert failed[1:] == ["end"]


def test_a_pipeline_streams_from_another_thread(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(hf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    target, draft = pair(vocab_size=260)
    pipeline, steps = hf.pipeline("text-generation", target, tokenizer=tokenizer, device="cpu"), []

    def streamed(**more):
        streamer = hf.TextIteratorStreamer(tokenizer, timeout=200)
        more |= {"streamer": streamer, "max_new_tokens": 12, "do_sample": False}
        (thread := threading.Thread(target=pipeline, args=["Hello"], kwargs=more)).start()
        text = "".join(streamer)
        thread.join()
        return text

    own = {"custom_generate": ours.CUSTOM_GENERATE, "trust_remote_code": True}
    assert streamed(assistant_model=draft, on_step=steps.append, **own) == streamed()
    assert steps


@pytest.mark.parametrize("own", [{"drafts": 4}, {"drafts": (3, 2)}, LOOKUP])
@pytest.mark.parametrize("more", [{}, {"repetition_penalty": 1.5}, {"is_first": True}], ids=str)
def test_xgrammars_processor(device, tokenizer, own, more, monkeypatch):
    xgrammar = pytest.importorskip("xgrammar.contrib.hf").xgr
    runs, process = [], config.process
    monkeypatch.setattr(config, "process", lambda *args: runs.append(1) or process(*args))
    target, draft = pair(vocab_size=260)
    patterns = ["[a-c]{9}", "(xy|z){2,30}", "q"]
    with torch.device("cpu"):
        info = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=260)
    grammars = list(map(xgrammar.GrammarCompiler(info).compile_regex, patterns))

    def given():
        processors = [xgrammar.contrib.hf.LogitsProcessor(grammars)]
        processors += [hf.SequenceBiasLogitsProcessor([[[64, 64], -9.0]])] * more.get(
            "is_first", False
        )
        penalty = more.get("repetition_penalty")
        return inputs(logits_processor=processors, eos_token_id=256, repetition_penalty=penalty)

    text = ours.generate(target, **given(), assistant_model=draft, **own)
    assert bool(runs) == ("is_first" in more)
    with torch.device("cpu"):
        assert torch.equal(text.cpu(), target.cpu().generate(**given()))
    assert re.fullmatch(patterns[0] + "<end>", tokenizer.decode(text[0, 4:14]))


def test_a_drafter_with_another_tokenizer_needs_both(tokenizer):
    given = inputs(assistant_model=model(vocab_size=20, bos_token_id=19))
    with pytest.raises(ValueError, match=r"^assistant_tokenizer"):
        ours.generate(model(), **given, assistant_tokenizer=tokenizer)
    with pytest.raises(ValueError, match="another tokenizer"):
        ours.generate(model(), **given)


def test_steps_do_not_keep_the_logits(monkeypatch):
    logits, steps, verify = [], [], decoder.Proposal.verify

    def watched(proposal, *args, **kwargs):
        logits.append(weakref.ref(proposal.target_logits))
        return verify(proposal, *args, **kwargs)

    monkeypatch.setattr(decoder.Proposal, "verify", watched)
    ours.generate(model(vocab_size=50_000), **inputs(), **LOOKUP, on_step=steps.append)
    gc.collect()
    assert logits and not any(ref() is not None for ref in logits)
    assert len(pickle.dumps(steps)) < 50_000


def test_prompt_lookup_copies_each_text_from_itself(device):
    """This model's text soon runs in a cycle."""
    with torch.device("cpu"):
        target, steps = model().to(device), []
    assert_same_text(target, LOOKUP | {"on_step": steps.append}, max_new_tokens=60)
    assert len(steps) < 2 * 40 and max(step.tokens.shape[1] for step in steps) == 6
    assert_same_text(target, LOOKUP, eos_token_id=[4, 5], no_repeat_ngram_size=3)


def test_sampling_with_prompt_lookup_follows_the_target(device):
    with torch.device("cpu"):
        target = model(vocab_size=3, bos_token_id=None, pad_token_id=None).to(device)
    prompt, steps = torch.tensor([[1, 2, 1, 0, 1, 2, 1]]), []
    more = {
        "do_sample": True,
        "max_new_tokens": 3,
        "num_return_sequences": 6000,
        "temperature": 3.0,
    }
    new = ours.generate(target, prompt, **more, **LOOKUP, on_step=steps.append)[:, 7:]
    texts = torch.cartesian_prod(*[torch.arange(3)] * 3)
    with torch.no_grad():
        logits = target(torch.cat([prompt.expand(27, 7), texts], 1)).logits[:, 6:-1]
    for temperature in (3.0, 2.0):
        law = oracle.law(logits, temperature).gather(2, texts[..., None]).prod(1)
        assert follows((new * torch.tensor([9, 3, 1])).sum(1), law) == (temperature == 3)
    assert (steps[0].tokens[:, 1] >= 0).any()


def test_the_length_follows_the_acceptance():
    target = model("llama")

    def drafts_per_step(draft, **more):
        steps = []
        own = {"assistant_model": draft, "on_step": steps.append, "max_new_tokens": 200}
        ours.generate(target, **inputs([[3, 1]], **own, **more))
        return sum(step.tokens.shape[1] - 1 for step in steps) / len(steps)

    twin = copy.deepcopy(target)
    assert drafts_per_step(twin) > 4 and drafts_per_step(model("llama")) < 1
    assert drafts_per_step(twin, num_assistant_tokens=3) <= 3


def test_drafting_stops_where_it_does_not_pay_and_is_tried_again():
    length, counts = Length(Costs(start=0.5, draft=0.4)), []
    for step in range(200):
        count = 0
        while length.wants(20 - count):
            length.add(0.9)
            count += 1
        length.learn(count * (step >= 100))
        counts.append(count)
    assert 0 < sum(map(bool, counts[50:100])) < 8 and min(counts[180:]) > 1


@pytest.mark.parametrize("more", [{}, {"do_sample": True}, {"output_scores": True}, "embedded"])
def test_prompt_lookup_replaces_a_drafter_that_cannot_pay(device, more, monkeypatch):
    """It has 15 of the target's 16 layers."""
    target, draft = (model("llama", num_hidden_layers=layers) for layers in (16, 15))
    monkeypatch.setattr(draft, "forward", functools.wraps(draft.forward)(lambda **_: 1 / 0))
    if more == "embedded":
        more = {"input_ids": None, "inputs_embeds": target.model.embed_tokens(torch.tensor([[1]]))}
    own = inputs([[1]], max_new_tokens=60, assistant_model=draft, seed=1) | more
    own["return_dict_in_generate"], steps = True, []
    target.lm_head.weight.data[3:] = 0  # so that the text repeats itself
    text = ours.generate(target, **own, on_step=steps.append).sequences
    assert torch.equal(text, ours.generate(target, **own, drafts=0).sequences)
    assert len(steps) < 60


def test_a_greedy_drafter_comes_to_use_a_draft_head(monkeypatch):
    """Here the drafter is the target itself, whose own logits must stay whole."""
    monkeypatch.setattr(drafter_heads, "LEAST_BYTES", 0)
    monkeypatch.setattr(head, "PASSES_BEFORE", 5)
    target, steps = model("llama", vocab_size=2000), []
    own = {"assistant_model": target, "drafts": 3}
    ours.generate(target, **inputs(), **own, do_sample=True)
    assert target.lm_head not in head._made
    assert_same_text(target, own | {"on_step": steps.append})
    assert head._made[target.lm_head].heads.work() and len(steps) <= 2 * 7
    assert type(target.lm_head) is torch.nn.Linear
    weight = weakref.ref(target.lm_head.weight)
    del target, own
    gc.collect(), gc.collect()
    assert weight() is None


def test_an_unsure_drafter_is_tuned_unless_there_is_a_seed():
    target = model("llama")
    with torch.no_grad():
        target.lm_head.weight *= 4
        (unsure := copy.deepcopy(target)).lm_head.weight /= 8

    def steps(**more):
        seen, own = [], {"assistant_model": unsure, "drafts": 3, "do_sample": True, "top_k": 0}
        ours.generate(target, **inputs(max_new_tokens=40), **own, on_step=seen.append, **more)
        return len(seen)

    assert steps() < 0.7 * steps(seed=0)
