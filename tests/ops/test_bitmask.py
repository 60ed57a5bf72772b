import json

import pytest
import torch

from helpers import DTYPES, INF, NAN, chains, fields, mixed_filters, pack
from specdec_jit import Status, sample, verify_chain


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [7, 4096, 5003, 140000])
@pytest.mark.parametrize("sampled", [False, True])
def test_a_mask_is_the_same_as_minus_infinity(device, dtype, size, sampled):
    arguments = chains(12, 3, size, dtype, sampled) | mixed_filters(12) | {"logprobs": True}
    logits = arguments.pop("target_logits")
    allowed = torch.rand(logits.shape) < 0.7
    allowed[..., 3] = True
    masked = verify_chain(
        logits.masked_fill(~allowed, NAN), token_bitmask=pack(allowed), **arguments
    )
    assert fields(masked) == fields(verify_chain(logits.masked_fill(~allowed, -INF), **arguments))


def test_packed_rows_and_spare_bits(device):
    mask = torch.tensor([[-1 << 4, -1], [-1 << 3, -1], [0, -1]]).int()
    tokens, cu_rows = torch.tensor([[4], [0]]), torch.tensor([0, 2, 3])
    result = verify_chain(
        torch.zeros(3, 5), tokens, cu_rows=cu_rows, token_bitmask=mask, temperature=0
    )
    assert result.tokens.tolist() == [[4, 3], [0, -1]]
    assert result.status.tolist() == [0, Status.BAD_TARGET]


def test_masks_made_by_xgrammar(device):
    xgrammar = pytest.importorskip("xgrammar")
    words = ["<eos>", *(f"w{i}" for i in range(60)), *'{}":, 0123456789', "age", '"age"', "true"]
    schema = {"type": "object", "properties": {"age": {"type": "integer"}}, "required": ["age"]}
    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo(words, stop_token_ids=[0]))
    grammar = compiler.compile_json_schema(json.dumps(schema), any_whitespace=False)
    mask = xgrammar.allocate_token_bitmask(1, len(words)).cpu()
    for seed in range(5):
        matcher, text = xgrammar.GrammarMatcher(grammar), ""
        while not matcher.is_terminated():
            matcher.fill_next_token_bitmask(mask)
            logits = torch.randn(1, len(words))
            theirs = logits.to("cpu", copy=True)
            xgrammar.apply_token_bitmask_inplace(theirs, mask)
            settings = {"seed": seed, "offset": len(text), "top_k": 5}
            token = sample(logits, token_bitmask=mask.to(device), **settings).item()
            assert token == sample(theirs.to(device), **settings).item()
            assert matcher.accept_token(token)
            text += words[token] if token else ""
        assert isinstance(json.loads(text)["age"], int)
