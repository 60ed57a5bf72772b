"""The plugin in a running SGLang, with CUDA graphs and the overlap scheduler."""

import json
import re
from collections import Counter

import pytest
import scipy.stats
import transformers
from probe import Probe

from byte_tokenizer import write_tokenizer
from specdec_jit._bench import made_up
from specdec_jit._bench.sglang import Sglang

pytestmark = pytest.mark.gpu

SIZE = made_up.SHAPES["small"][0]
OWN_SHAPE = dict.fromkeys(
    f"speculative_{n}" for n in ("num_steps", "eagle_topk", "num_draft_tokens")
)
ENGINES = {
    "chain": {},
    "tree": {"speculative_eagle_topk": 3, "speculative_num_draft_tokens": 8},
    "block_rule": {
        "speculative_use_rejection_sampling": True,
        "speculative_use_block_verification": True,
    },
    "seeded": {"enable_deterministic_inference": True},
    "standalone": {"speculative_algorithm": "STANDALONE"},
    "ngram": OWN_SHAPE | {"speculative_algorithm": "NGRAM", "speculative_draft_model_path": None},
    "dflash": OWN_SHAPE | {"speculative_algorithm": "DFLASH"},
    "dspark": OWN_SHAPE | {"speculative_algorithm": "DSPARK"},
}
BLOCK = {"num_target_layers": 2, "target_layer_ids": [0], "block_size": 4, "mask_token_id": 300}
DRAFTERS = {
    "standalone": {},
    "dflash": {"architectures": ["DFlashDraftModel"], "dflash_config": BLOCK},
    "dspark": {"architectures": ["Qwen3DSparkModel"], "dflash_config": BLOCK}
    | {"markov_rank": 64, "markov_head_type": "vanilla"},
}
SMALL = {
    "skip_tokenizer_init": False,
    "attention_backend": "triton",
    "max_running_requests": 32,
    "max_total_tokens": 8192,
    "mem_fraction_static": 0.9,
    "cuda_graph_bs_decode": [1, 8, 32],
    "disable_prefill_cuda_graph": True,
    "disable_flashinfer_autotune": True,
    "random_seed": 0,
    "log_level": "info",
}


@pytest.fixture(scope="module", params=ENGINES)
def engine(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    options = made_up.sglang_arguments("small", folder) | SMALL | ENGINES[request.param]
    if request.param in DRAFTERS:
        target = json.loads((folder / "target/config.json").read_text())
        (folder / "draft/config.json").write_text(json.dumps(target | DRAFTERS[request.param]))
    for model in ("target", "draft"):
        write_tokenizer(folder / model, SIZE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPECDEC_JIT_PLUGIN", "require")
        started = Sglang(options, folder, Probe)
    started.ask("plant_weights")
    started.name = request.param
    started.tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "target")
    yield started
    assert started.ask("faults") == [0, 0]
    started.engine.shutdown()


def generate(engine, variant, prompts, settings, tokens):
    """Under rejection sampling, SGLang draws even a greedy request's first draft."""
    engine.ask("reseed")
    engine.ask("use", variant=variant)
    outputs = engine.generate(prompts, settings, tokens)
    lists = outputs[0]["meta_info"].get("output_top_logprobs") or ()
    engine.logprobs = [value for listed in lists for value, *_ in listed]
    return [output["output_ids"] for output in outputs]


@pytest.mark.parametrize(
    "extras",
    [
        {},
        {"presence_penalty": 0.5, "frequency_penalty": 0.3, "repetition_penalty": 1.2},
        {"min_new_tokens": 9, "stop_token_ids": list(range(0, SIZE, 64)), "ignore_eos": False},
        {"logit_bias": {"7": 15.0}, "frequency_penalty": 1.0},
        {"regex": "[a-f]{40}"},
        {"logprobs": 2, "presence_penalty": 0.5},
    ],
    ids=lambda extras: next(iter(extras), "plain"),
)
def test_greedy_text_equals_stock(engine, extras):
    """The model's rounding depends on when a neighbour joins, so logprobs are compared alone."""
    settings = [{"temperature": 0.0} | extras, *[{"temperature": 0.0}] * ("logprobs" not in extras)]
    for prompt in made_up.prompts(3, 20):
        stock, ours = (
            (generate(engine, variant, [prompt] * len(settings), settings, 24), engine.logprobs)
            for variant in ("stock", "plugin")
        )
        assert ours[0] == stock[0] and len(ours[0][0]) >= 9
        rounding = 0 if engine.name == "seeded" else 1e-4
        assert ours[1] == pytest.approx(stock[1], rel=rounding, abs=rounding)
        assert bool(ours[1]) == ("logprobs" in extras)


def test_the_drafter_reads_a_small_copy_of_the_head(engine):
    assert bool(engine.ask("heads")) == (engine.name not in ("ngram", "dspark"))
    if engine.name in ("chain", "tree", "block_rule", "seeded"):
        assert (
            engine.generate_and_count(made_up.prompts(8, 20), [{"temperature": 0.0}] * 8, 48)[1] > 2
        )


def test_the_targets_logits_are_not_widened(engine):
    is_widened = engine.name in ("block_rule", "dflash", "dspark")
    assert engine.ask("narrow_dtype") == ("None" if is_widened else "torch.bfloat16")


def test_the_plugin_draws_and_tunes_the_drafts_of_chains(engine):
    generate(engine, "plugin", made_up.prompts(32, 20), [{"temperature": 2.0}] * 32, 48)
    scales = engine.ask("scales")
    assert (scales is not None) == (engine.name in ("chain", "seeded", "standalone", "dflash"))
    if engine.name == "chain":  # The other drafters' weights are not planted.
        requests = made_up.prompts(32, 20), [{"temperature": 1.5, "top_k": 8}] * 32, 48
        ours = engine.generate_and_count(*requests)[1]
        engine.ask("use", variant="stock")  # It takes the same drafts as fixed ones.
        assert ours > 1.1 * engine.generate_and_count(*requests)[1] and 0.5 < scales[0] < 2


def test_the_counters_follow_the_steps(engine):
    before = engine.ask("totals")
    generate(engine, "plugin", made_up.prompts(4, 20), [{"temperature": 1.0}] * 4, 24)
    after = engine.ask("totals")
    steps = {route: count - before["routes"][route] for route, count in after["routes"].items()}
    assert steps["plugin"] >= 4 and steps["mixed"] == steps["engine"] == 0
    assert after["reached"][0] > sum(before["reached"][:1])


def test_sampled_requests_keep_their_grammar(engine):
    settings = [{"temperature": 1.5, "presence_penalty": 0.5, "regex": "[a-f]{40}"}, {}] * 8
    texts = generate(engine, "plugin", made_up.prompts(16, 20), settings, 24)[::2]
    assert all(re.fullmatch("[a-f]{24}", engine.tokenizer.decode(text)) for text in texts)


@pytest.mark.parametrize("extras", [{}, {"presence_penalty": 2.0, "regex": "[a-c]{9}"}], ids=bool)
def test_sampled_text_is_distributed_like_stock(engine, extras):
    """The first token comes from the prefill, and the next two from verification."""
    if extras and engine.name not in ("chain", "dflash"):
        pytest.skip("these two show it for our own drafts")

    def counts(variant, temperature):
        filters = {"temperature": temperature, "top_k": 3, "top_p": 0.97} | extras
        settings = [filters | {"sampling_seed": seed} for seed in range(800)]
        texts = generate(engine, variant, made_up.prompts(1, 8) * 800, settings, 3)
        return Counter(map(tuple, texts))

    def p_value(a, b):
        common = [text for text, count in (a + b).items() if count >= 12]
        table = [[*(own[t] for t in common), 801 - sum(own[t] for t in common)] for own in (a, b)]
        return scipy.stats.chi2_contingency(table).pvalue

    ours = counts("plugin", 1.5)
    assert p_value(ours, counts("stock", 1.5)) > 1e-4 > p_value(ours, counts("stock", 0.7))


def test_a_seed_repeats_its_text(engine):
    if engine.name != "seeded":
        pytest.skip("when it speculates, SGLang takes seeds only in its deterministic mode")
    first, again, other = (
        generate(engine, "plugin", made_up.prompts(1, 8), [{"sampling_seed": seed}], 40)
        for seed in (5, 5, 6)
    )
    assert first == again != other
