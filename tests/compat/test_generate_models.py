"""`generate` serves every model and input of plain `generate`, with drafts wherever it can."""

import copy

import pytest
import torch
from packaging.version import Version
from torch.utils._python_dispatch import TorchDispatchMode

hf = pytest.importorskip("transformers")
from specdec_jit.compat import transformers as ours  # noqa: E402
from tiny_models import PROMPTS, SIZES, UNUSUAL, Recorder, inputs, model, pair  # noqa: E402

LOOKUP = {"prompt_lookup_num_tokens": 5}
ONE = [[3, 1, 2, 5, 1]]
IS_OLD = Version(hf.__version__) < Version("5.27")


def passes(target, given, **own):
    """How many the target takes for the text of plain `generate`."""
    steps, expected = [], target.generate(**copy.deepcopy(given))
    assert torch.equal(ours.generate(target, **given, **own, on_step=steps.append), expected)
    return len(steps)


@pytest.mark.parametrize("kind", UNUSUAL)
@pytest.mark.parametrize("prompts", [PROMPTS, ONE], ids=["batch", "one"])
def test_models_that_take_only_chains(device, kind, prompts, caplog):
    (target, draft), given = pair(kind, **UNUSUAL[kind]), inputs(prompts, max_new_tokens=13)
    count = passes(target, given, assistant_model=target, drafts=3)
    if "no cache that can take drafts back" in caplog.text and IS_OLD:
        pytest.skip("this transformers cannot take back a recurrent state")
    assert count == 4 and "without drafts" not in caplog.text
    passes(target, given, assistant_model=draft, drafts=3)
    passes(model("llama"), given, assistant_model=draft)


def test_a_drafter_that_takes_only_chains_is_taken_back_exactly():
    """The processor makes every fifth token differ from its draft, and the others stand."""
    target = model("lfm2", **UNUSUAL["lfm2"])

    def surprise(ids, scores):
        return scores.roll(int(ids.shape[1] % 5 == 0), 1)

    assert (
        passes(target, inputs(ONE, logits_processor=[surprise]), draft_model=target, drafts=9) == 6
    )


def test_attention_that_takes_no_tree_mask(device):
    hf.AttentionInterface.register("causal_only", hf.AttentionInterface()["sdpa"])
    hf.AttentionMaskInterface.register("causal_only", hf.AttentionMaskInterface()["sdpa"])
    target = model("llama", attention="causal_only")
    assert passes(target, inputs(), assistant_model=target, drafts=(2, 2, 2)) == 7


@pytest.mark.parametrize(
    "case", ["embeds", "token_types", "positions", "right_padding", "float64", "static", "new_ids"]
)
def test_other_inputs(device, case):
    target, given = model(), inputs()
    ids, own = given["input_ids"], {"assistant_model": target, "drafts": 3}
    if case == "embeds":
        given["inputs_embeds"] = target.get_input_embeddings()(given.pop("input_ids")).detach()
        assert passes(target, given | {"max_new_tokens": 60}, **own) < 60
    elif case == "token_types":
        given["token_type_ids"] = torch.zeros_like(ids)
    elif case == "positions":
        given["position_ids"] = torch.arange(5, 9).expand(3, 4)
    elif case == "right_padding":
        given = inputs([[1, 0], [1, 2]])
    elif case == "float64":
        assert passes(target.double(), given, **own) == 6
    else:
        given = inputs(ONE, disable_compile=True)
        cache = hf.StaticCache(target.config, 40) if case == "static" else hf.DynamicCache()
        with torch.no_grad():
            target(given["input_ids"][:, :2], past_key_values=cache)
        given["past_key_values"] = cache
        given["input_ids"] = given["input_ids"][:, 2 * (case == "new_ids") :]
    passes(target, copy.deepcopy(given), **own)
    passes(target, given, **LOOKUP)


def test_an_image():
    language = model("gemma3_text", vocab_size=20, head_dim=8).config
    vision = SIZES | {"intermediate_size": 16, "image_size": 28, "patch_size": 14}
    made = hf.Gemma3Config(
        text_config=language, vision_config=vision, mm_tokens_per_image=4, image_token_index=19
    )
    target = hf.Gemma3ForConditionalGeneration(made).eval()
    given = inputs([[1, 19, 19, 19, 19, 2]], pixel_values=torch.randn(1, 3, 28, 28), pad_token_id=0)
    given["token_type_ids"] = (given["input_ids"] == 19).long()
    assert passes(target, given, **LOOKUP) < 24


@pytest.mark.parametrize("kind", ["qwen3_5_text", "llama4_text"])
def test_plain_generate_continues_from_the_cache(kind):
    target, draft = pair(kind, **UNUSUAL[kind])
    given = inputs(ONE, max_new_tokens=9, return_dict_in_generate=True)
    text, cache = ours.generate(target, **given, assistant_model=draft, drafts=3).values()
    assert not any(getattr(layer, "record_past", False) for layer in cache.layers)
    rest = target.generate(
        text, attention_mask=torch.ones_like(text), past_key_values=cache, max_new_tokens=15
    )
    assert torch.equal(rest, target.generate(**inputs(ONE)))


def test_training_mode_with_gradient_checkpointing():
    target, draft = pair("llama")
    expected = target.generate(**inputs())
    target.train().gradient_checkpointing_enable()
    try:
        assert torch.equal(ours.generate(target, **inputs(), assistant_model=draft), expected)
    except ValueError as error:
        assert "call model.eval()" in str(error)


@pytest.mark.parametrize(
    ("kind", "more", "reason"),
    [
        ("openai-gpt", {}, "keeps no KV cache"),
        ("lfm2", {"use_cache": False}, "no cache that can take drafts back"),
        ("gpt2", {"output_hidden_states": True, "output_attentions": True}, "hidden states"),
        ("gpt2", {"assistant_early_exit": 1}, "take one text"),
        ("gpt2", {"num_beams": 2}, "num_beams"),
        ("t5", {}, "is_encoder_decoder"),
    ],
)
def test_what_takes_no_drafts_is_decoded_with_one_log_line(kind, more, reason, caplog):
    if kind == "t5":
        made = hf.T5Config(
            vocab_size=11, d_model=16, d_ff=16, num_layers=1, decoder_start_token_id=0
        )
        target = hf.T5ForConditionalGeneration(made).eval()
    else:
        target = model(kind, attention="eager", **UNUSUAL.get(kind, {}))
    given = inputs(max_new_tokens=5, return_dict_in_generate=True, **more)

    def values(result):
        return {name: own for name, own in result.items() if not isinstance(own, hf.Cache)}

    expected = values(target.generate(**given | {"assistant_early_exit": None}))
    for result in (
        ours.generate(target, **given, draft_model=model()),
        target.generate(**given, draft_model=model(), custom_generate=ours.speculate),
    ):
        torch.testing.assert_close(values(result), expected)
    assert [reason in r.message for r in caplog.records if r.name == "specdec_jit"] == [True] * 2


def test_other_ways_to_decode_are_left_to_transformers(tokenizer):
    target, tokenizer = model(vocab_size=260), copy.deepcopy(tokenizer)
    tokenizer.pad_token = tokenizer.bos_token = tokenizer.eos_token
    given = inputs([[40, 41]], tokenizer=tokenizer, token_healing=True)
    expected, streamed = Recorder(), Recorder()
    target.generate(**given, streamer=expected)
    ours.generate(target, **given, **LOOKUP, streamer=streamed)
    assert streamed == expected
    assert ours.generate(target, **inputs(), custom_generate=lambda *_, **__: "own") == "own"
    with pytest.raises(ValueError, match=r"^seed cannot be used with num_beams"):
        ours.generate(target, **inputs(), num_beams=2, seed=3)


def test_early_exit_drafts():
    target = model("llama")
    for part in (target.model.layers[1].self_attn.o_proj, target.model.layers[1].mlp.down_proj):
        part.weight.data *= 0.02
    assert passes(target, inputs(ONE), assistant_early_exit=1) < 20


def test_a_drafter_with_another_tokenizer(tokenizer):
    target, other = model(vocab_size=90), copy.deepcopy(tokenizer)
    other.add_tokens(["new"])
    own = {"assistant_model": target, "tokenizer": tokenizer, "assistant_tokenizer": other}
    assert passes(target, inputs([[40, 41, 42]]), **own) < 24


@pytest.mark.skipif(IS_OLD, reason="this transformers lacks some of these drafters")
@pytest.mark.parametrize("kind", ["mtp", "dflash", "gemma4"])
def test_drafters_that_read_hidden_states_draft_as_in_transformers(kind, monkeypatch):
    sizes = SIZES | {"intermediate_size": 16, "num_key_value_heads": 1, "head_dim": 8}
    if kind == "mtp":
        experts = {"moe_intermediate_size": 8, "n_routed_experts": 2, "num_experts_per_tok": 1}
        target, own = model("glm4_moe", 4, **sizes, **experts), {"use_mtp": True}
        mtp, made = hf.modeling_layers.MtpModel, hf.modeling_layers.MtpModel(target, 1).eval()
        monkeypatch.setattr(mtp, "from_pretrained", lambda *_, **__: made)
    elif kind == "dflash":
        block = {"block_size": 3, "mask_token_id": 0, "target_layer_ids": [0]}
        made = hf.MuseGlimmerAssistantModel(hf.MuseGlimmerAssistantConfig(**sizes, **block))
        target, own = model("llama", 4), {"assistant_model": made, "speculation_type": "dflash"}
    else:
        sizes |= {"layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 8}
        sizes |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
        target = model("gemma4_text", 4, **sizes)
        text = hf.Gemma4TextConfig(vocab_size=4, **sizes, num_kv_shared_layers=2)
        made = hf.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=16)
        own = {"assistant_model": hf.Gemma4AssistantForCausalLM(made).eval()}
        own["assistant_model"].generation_config.num_assistant_tokens = 2
    given, fed = inputs([[1, 2, 3, 1]]), []
    passes(target, given, **own)
    target.register_forward_pre_hook(
        lambda _, args, kwargs: fed.append(kwargs["input_ids"][0].tolist()), with_kwargs=True
    )
    target.generate(**given, **own)
    theirs, fed[:] = fed[:8], []
    ours.generate(target, **given, **own)
    assert fed[:8] == theirs and len(theirs[1]) > 1


class Largest(TorchDispatchMode):
    """Notes the elements of the largest tensor that is made."""

    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.size = max(self.size, result.numel() if torch.is_tensor(result) else 0)
        return result


@pytest.mark.parametrize(
    ("kind", "padding", "chunk"),
    [("llama", 0, None), ("llama", 5, 100), ("mistral", 0, 100), ("gemma3_text", 5, 100)],
)
@pytest.mark.parametrize("drafts", [{"drafts": (2, 2)}, LOOKUP], ids=["tree", "lookup"])
def test_a_long_prompt_takes_the_memory_of_plain_generate(kind, padding, chunk, drafts):
    window = {} if kind == "llama" else {"sliding_window": 40, "head_dim": 8}
    if kind == "gemma3_text":
        window["layer_types"] = ["sliding_attention", "full_attention"]
    target, draft = pair(kind, **window)
    ids = torch.randint(1, 11, (2, 1500))
    ids[0, :padding] = 0
    given = inputs(ids, prefill_chunk_size=chunk, max_new_tokens=12, return_dict_in_generate=True)
    with Largest() as plain:
        expected, _ = target.generate(**given).values()
    with Largest() as own:
        text, cache = ours.generate(target, **given, **drafts, assistant_model=draft).values()
    assert torch.equal(text, expected) and own.size <= 1.5 * plain.size < 1500**2
    more = {
        "attention_mask": (text != 0).long() | (torch.arange(1512) >= 1500),
        "max_new_tokens": 4,
    }
    assert torch.equal(
        target.generate(text, **more, past_key_values=cache), target.generate(text, **more)
    )
