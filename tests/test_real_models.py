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
@pytest.mark.parametrize("settings", [{"temperature": 0}, {"draft_logits": None}, {}])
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


def test_the_demos_greedy_text_is_that_of_plain_decoding():
    target, draft, tokenizer = real_logits.models()
    import demo

    prompt = tokenizer.encode(real_logits.PROMPTS[0])
    new, passes = demo.generate(target, draft, prompt, demo.Options(tokens=32, temperature=0))
    assert new == plain_greedy(target, prompt, 32)
    assert passes < 24


@pytest.mark.parametrize("drafts", [0, 3])
def test_the_demo_with_small_random_models(device, drafts):
    transformers = pytest.importorskip("transformers")
    import demo

    config = transformers.GPT2Config(
        vocab_size=11,
        n_embd=16,
        n_layer=1,
        n_head=2,
        initializer_range=1.0,
        bos_token_id=0,
        eos_token_id=0,
    )
    target, draft = (transformers.GPT2LMHeadModel(config).eval() for _ in range(2))
    expected = plain_greedy(target, [1, 2], 40)
    options = demo.Options(tokens=40, drafts=drafts, temperature=0)
    assert demo.generate(target, draft, [1, 2], options)[0] == expected
    stopped = demo.generate(target, target, [1, 2], options, stop=expected[5])[0]
    assert stopped == expected[: expected.index(expected[5]) + 1]


def test_the_demo_as_a_program():
    real_logits.models()
    output = run_python(ROOT / "scripts/demo.py", "--tokens", 12, "--prompt", "Hello").stdout
    assert output.startswith("Hello") and "per target pass" in output
