import pytest
import torch

import oracle
import real_logits
from helpers import DTYPES, each_tensor, fields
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
        assert fields(verify_chain(**on_gpu, seed=seed, offset=0)) == fields(
            verify_chain(**on_cpu, seed=seed, offset=0)
        )


@pytest.mark.parametrize("drafts", [4, (3, 2, 1)])
def test_greedy_generate_gives_the_text_of_plain_decoding(drafts):
    target, draft, tokenizer = real_logits.models()
    from specdec_jit.compat.transformers import speculate

    tokenizer.pad_token, passes = tokenizer.eos_token, []
    prompts = tokenizer(
        real_logits.PROMPTS[:3], padding=True, padding_side="left", return_tensors="pt"
    )
    settings = {**prompts, "max_new_tokens": 32, "eos_token_id": tokenizer.encode(")")}
    text = target.generate(
        **settings,
        custom_generate=speculate,
        draft_model=draft,
        drafts=drafts,
        on_step=passes.append,
    )
    assert torch.equal(text, target.generate(**settings))
    assert len(passes) < 24


def test_a_stop_string_ends_the_text_inside_a_step():
    target, draft, tokenizer = real_logits.models()
    from transformers import StopStringCriteria

    from specdec_jit.compat.transformers import speculate

    ids = target.generate(
        **tokenizer(real_logits.PROMPTS[2], return_tensors="pt"),
        max_new_tokens=20,
        stopping_criteria=[StopStringCriteria(tokenizer, ["six, sev"])],
        custom_generate=speculate,
        draft_model=draft,
        drafts=8,
    )
    assert tokenizer.decode(ids[0]) == "One, two, three, four, five, six, seven"
