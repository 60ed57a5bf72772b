import pytest
import torch

import oracle
import real_logits
from helpers import DTYPES, ROOT, each_tensor, fields, run_python
from specdec_jit import softmax, verify_chain


def test_softmax_of_real_logits(device):
    logits = real_logits.load()["target_logits"].to(device)
    torch.testing.assert_close(
        softmax(logits, 0.7).double(), oracle.law(logits, 0.7), rtol=2e-5, atol=1e-12
    )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "settings",
    [{"temperature": 0}, {"draft_logits": None}, {}, {"rule": "block", "top_k": 50, "top_p": 0.9}],
)
def test_the_gpu_gives_the_cpus_tokens_on_real_logits(dtype, settings):
    on_cpu = (
        each_tensor(real_logits.load(), lambda x: x.to(dtype) if x.dim() == 3 else x) | settings
    )
    on_gpu = each_tensor(on_cpu, torch.Tensor.cuda)
    for seed in range(8):
        assert fields(verify_chain(**on_gpu, seed=seed)) == fields(
            verify_chain(**on_cpu, seed=seed)
        )


def plain_greedy(model, prompt, count):
    ids = torch.tensor([prompt], device=model.device)
    for _ in range(count):
        with torch.no_grad():
            ids = torch.cat([ids, model(ids).logits[:, -1:].argmax(-1)], 1)
    return ids[0, len(prompt) :].tolist()


@pytest.mark.parametrize("widths", [(1, 1, 1, 1), (3, 2, 1)])
def test_the_demos_greedy_text_is_that_of_plain_decoding(widths):
    target, draft, tokenizer = real_logits.models()
    import demo

    prompt = tokenizer.encode(real_logits.PROMPTS[0])
    made = demo.generate(target, draft, prompt, 32, demo.Options(widths, temperature=0))
    assert made.tokens == plain_greedy(target, prompt, 32)
    assert made.passes < 24


@pytest.mark.parametrize("widths", [(), (1, 1, 1), (5, 4, 2)])
def test_the_demo_with_small_random_models(device, widths):
    transformers = pytest.importorskip("transformers")
    import demo

    sizes = {"vocab_size": 11, "n_embd": 16, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, initializer_range=1.0, bos_token_id=0, eos_token_id=0)
    target, draft = (transformers.GPT2LMHeadModel(config).eval() for _ in range(2))
    expected = plain_greedy(target, [1], 40)
    greedy = demo.Options(widths, temperature=0)
    assert demo.generate(target, draft, [1], 40, greedy).tokens == expected
    stopped = demo.generate(target, target, [1], 40, greedy, stop=expected[5]).tokens
    assert stopped == expected[: expected.index(expected[5]) + 1]
    # With fixed drafts, speculation does not change a sampled text either.
    texts = [
        demo.generate(target, draft, [1], 40, demo.Options(w, None, temperature=3)).tokens
        for w in (widths, ())
    ]
    assert texts[0] == texts[1] != expected


def test_the_demo_as_a_program():
    real_logits.models()
    output = run_python(
        ROOT / "scripts/demo.py", "--tokens", 12, "--prompt", "Hello", "--top-p", 0.9
    ).stdout
    assert output.startswith("Hello") and "per target pass" in output and "block" in output
