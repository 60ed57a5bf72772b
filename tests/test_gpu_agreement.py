"""The GPU gives the CPU's tokens, and the same bits on every schedule and code path."""

import dataclasses
import itertools

import pytest
import torch

import oracle
from helpers import DTYPES, chains, each_tensor, fields, run_python, schedule
from specdec_jit import _kernels, sample, softmax, verify_chain
from specdec_jit._jit import loader, spec

pytestmark = pytest.mark.gpu
SIZES = [5, 1000, 8193, 32000, 50257, 128256, 151936, 300000]


def mixed_batch(batch, size, dtype, sampled):
    arguments = chains(batch, 4, size, dtype, sampled)
    arguments["draft_tokens"][1::4, 2] = -1
    return arguments | {"temperature": (torch.arange(batch) % 3) * 0.55}


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", SIZES)
def test_the_cpu_agrees(cuda, size, dtype, sampled):
    arguments = mixed_batch(24, size, dtype, sampled)
    on_cpu = verify_chain(**each_tensor(arguments, torch.Tensor.cpu))
    assert fields(verify_chain(**arguments)) == fields(on_cpu)


def test_the_cpu_agrees_on_the_longest_flat_rows(cuda):
    logits = torch.randn(8, 2**22).bfloat16()
    assert sample(logits, seed=1).tolist() == sample(logits.cpu(), seed=1).tolist()


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize("size", SIZES)
def test_verification_on_every_schedule(cuda, size, sampled):
    arguments = mixed_batch(12, size, torch.bfloat16, sampled)
    expected = fields(verify_chain(**arguments))
    for shape in itertools.product([1, 2, 3, 8, 16], [1, 4, 31], [1, 2, 5]):
        with schedule("verify", *shape):
            assert fields(verify_chain(**arguments, enable_pdl=True)) == expected, shape


@pytest.mark.parametrize("sampled", [False, True])
def test_every_batch_size_gives_a_request_the_same_tokens(cuda, sampled):
    arguments = mixed_batch(300, 128256, torch.bfloat16, sampled)
    tokens = verify_chain(**arguments).tokens
    for batch in (1, 2, 7, 16, 33, 64, 130):
        last = each_tensor(arguments, lambda x, batch=batch: x[-batch:])
        assert torch.equal(verify_chain(**last).tokens, tokens[-batch:])


@pytest.mark.parametrize("size", [*SIZES, 600001])
def test_softmax_on_every_schedule(cuda, size):
    logits, temperature = torch.randn(3, size).half(), torch.tensor([1, 0, 0.3])
    expected = softmax(logits, temperature)
    for shape in itertools.product([1, 2, 3, 8, 16], [1, 5, 32]):
        with schedule("softmax", *shape):
            assert torch.equal(softmax(logits, temperature, True), expected), shape


@dataclasses.dataclass(frozen=True)
class AsAmpere(spec.Target):
    """The code written for sm_80, assembled for the GPU at hand."""

    def nvcc_flags(self):
        return (*spec.NVCC_FLAGS, f"-gencode=arch=compute_80,code=sm_{self.arch}")


def test_the_code_for_sm_80(cuda, monkeypatch):
    cases = [
        mixed_batch(b, size, torch.bfloat16, q)
        for size in SIZES
        for b, q in ((2, True), (150, False))
    ]

    def results():
        verified = [verify_chain(**case, enable_pdl=True).tokens for case in cases]
        return verified + [softmax(case["target_logits"][:2], 0.7, True) for case in cases]

    expected = results()
    target = AsAmpere(_kernels.target_of(cuda).arch)
    for name, module in _kernels.MODULES.items():
        monkeypatch.setitem(_kernels._loaded, (name, cuda), loader.load(module, target))
    for got, wanted in zip(results(), expected, strict=True):
        torch.testing.assert_close(
            got, wanted, rtol=0, atol=0, msg=lambda text, got=got: f"{got.shape}: {text}"
        )


def test_two_processes_repeat_each_other(cuda):
    code = """
import hashlib, torch, specdec_jit as s
torch.manual_seed(0)
x = torch.randn(64, 2, 131072, device="cuda").round().bfloat16()
def run():
    tokens = s.verify_chain(x, x[:, :1].argmax(-1), x[:, 1:], seed=7).tokens
    return torch.cat([s.softmax(x[:, 0]).view(torch.int32), tokens], 1)
first = run()
assert all(torch.equal(run(), first) for _ in range(100))
print(hashlib.sha256(first.cpu().numpy()).hexdigest())
"""
    assert run_python("-c", code).stdout == run_python("-c", code).stdout != ""


@pytest.mark.parametrize("rows", [16400, 32800])
def test_offsets_past_32_bits(cuda, rows):
    if torch.cuda.mem_get_info()[0] < rows * 131072 * 6.5:
        pytest.skip("not enough GPU memory")
    ids = torch.arange(rows)
    logits = torch.zeros(rows, 131072, dtype=torch.bfloat16)
    logits[ids, ids] = 60
    checked = [0, 16383, 16384, rows - 1]
    torch.testing.assert_close(softmax(logits)[checked].double(), oracle.law(logits[checked]))
    assert torch.equal(sample(logits), ids.int())
    pairs = logits.view(-1, 2, 131072)
    for draft in (None, pairs[:, :1]):
        assert torch.equal(verify_chain(pairs, ids[::2, None], draft).tokens.flatten(), ids.int())
    packed = verify_chain(logits, ids[::2, None], cu_rows=torch.arange(0, rows + 1, 2).int())
    assert torch.equal(packed.tokens.flatten(), ids.int())
    del logits, pairs, draft
    torch.cuda.empty_cache()
