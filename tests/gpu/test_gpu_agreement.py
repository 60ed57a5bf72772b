"""The GPU gives the CPU's tokens, and the same bits on every schedule and code path."""

import dataclasses
import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import oracle
from call_kinds import KINDS, greedy_batch, mixed_batch, verify
from helpers import (
    DTYPES,
    NAN,
    each_tensor,
    fields,
    made_up_head,
    misaligned,
    only_general_kernels,
    run_python,
    schedule,
)
from ops.test_propose import proposals
from specdec_jit import (
    DraftHead,
    Logprobs,
    draw_children,
    sample,
    softmax,
    verify_chain,
    verify_tree,
)
from specdec_jit._jit import cache, loader, settings, spec
from specdec_jit._launch import abi, libraries, modules
from specdec_jit.compat import flashinfer

pytestmark = pytest.mark.gpu
SIZES = [7, 1000, 8193, 32000, 50257, 128256, 151936, 300000]


kinds = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: "-".join(map(str, kind)))


@kinds
@pytest.mark.parametrize("size", SIZES)
def test_the_cpu_agrees(cuda, size, kind):
    for dtype in DTYPES:
        arguments = mixed_batch(14, size, dtype, kind)
        assert fields(verify(arguments)) == fields(verify(each_tensor(arguments, torch.Tensor.cpu)))


@pytest.mark.parametrize("size", SIZES)
def test_proposals_on_the_cpu_and_on_every_schedule(cuda, size):
    for dtype in DTYPES:
        for call in proposals(14, size, dtype):
            tokens, q = call()
            on_the_cpu, their_q = call(lambda tensor: tensor.cpu())
            assert tokens.tolist() == on_the_cpu.tolist()
            for own, theirs in zip(q[:-1], their_q[:-1], strict=True):
                rtol = 1e-4 * own.is_floating_point()
                torch.testing.assert_close(own.cpu(), theirs, rtol=rtol, atol=1e-30)
            for shape in itertools.product([1, 2, 16], [1, 3, 31]):
                with schedule(*shape):
                    torch.testing.assert_close(call(), (tokens, q), rtol=0, atol=0)


def test_the_cpu_agrees_on_the_longest_flat_rows(cuda):
    logits = torch.randn(8, 2**22).bfloat16()
    assert (
        sample(logits, seed=1, offset=0).tolist() == sample(logits.cpu(), seed=1, offset=0).tolist()
    )


@kinds
@pytest.mark.parametrize("size", SIZES)
def test_verification_on_every_schedule(cuda, size, kind):
    arguments = mixed_batch(12, size, torch.bfloat16, kind) | {"logprobs": kind[-1] is True}
    expected = fields(verify(arguments))
    # After a single poll, some of a team's blocks give up on the other teams and some do not.
    crews = [(1, 0), (2, 0), (3, 1), (5, 0), (5, 1)]
    for *shape, (teams, polls) in itertools.product([1, 2, 4, 16], [1, 3, 31], crews):
        with schedule(*shape, teams, polls):
            assert fields(verify(arguments)) == expected, (shape, teams, polls)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [5, 3001, 151936, 300000])
def test_a_split_argmax_gives_the_cpus_results(cuda, size, dtype):
    for drafts, top_k in ((1, 0), (4, 5), (11, 0)):
        arguments = greedy_batch(drafts, size, dtype) | {"top_k": top_k}
        expected = fields(verify_chain(**each_tensor(arguments, torch.Tensor.cpu)))
        assert fields(verify_chain(**arguments)) == expected
        for *shape, polls in itertools.product([1, 2, 16], [1, 3, 31], [0, 1]):
            with schedule(*shape, drafts + 1, polls):
                assert fields(verify_chain(**arguments)) == expected, (drafts, shape, polls)


@kinds
def test_every_batch_size_gives_a_request_the_same_tokens(cuda, kind):
    arguments = mixed_batch(200, 128256, torch.bfloat16, kind)
    tokens = verify(arguments).tokens
    for batch in (1, 2, 7, 16, 33, 64, 130):
        last = each_tensor(arguments, lambda x, batch=batch: x[-batch:])
        assert torch.equal(verify(last).tokens, tokens[-batch:])


@pytest.mark.parametrize("size", [*SIZES, 600001])
def test_softmax_on_every_schedule(cuda, size):
    logits, temperature = torch.randn(3, size).half(), torch.tensor([1, 0, 0.3])
    expected = softmax(logits, temperature)
    for shape in itertools.product([1, 2, 3, 8, 16], [1, 5, 32]):
        with schedule(*shape):
            assert torch.equal(softmax(logits, temperature, True), expected), shape


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("fill", [NAN, 100.0])
def test_rows_may_start_and_end_anywhere_in_a_vector(cuda, dtype, fill):
    def results(p, q, drafts):
        settings = {"seed": 3, "offset": 0, "temperature": torch.arange(16) % 4 * 0.7}
        verified = [
            fields(verify_chain(p, drafts, given, top_k=top_k, **settings))
            for given in (None, q, q.float())
            for top_k in (0, 3)
        ]
        return verified, softmax(p[:, 0], 0.7).tolist()

    for size in (*range(1, 18), *range(505, 521), *range(1016, 1034), 2047, 131073):
        p, q = torch.randn(2, 16, 3, size).to(dtype)
        p[..., -8:] += 5 + size // 30000  # so that the tokens at the edges are drawn
        p[..., :8] += 5 + size // 30000
        q, drafts = q[:, :2], p[:, :2].argmax(-1)
        # Logits that are not adjacent are loaded one by one.
        expected = results(*(torch.stack([x, x], -1)[..., 0] for x in (p, q)), drafts)
        padding = 1 + size % 2  # an odd stride, so rows start at every place
        ragged = [misaligned(x, shift, padding, fill) for x, shift in ((p, 0), (q, 1))]
        assert ragged[0].stride(1) % 2 and results(*ragged, drafts) == expected, size


@pytest.mark.parametrize("logprobs", [True, Logprobs(20, "sampled", entropy=True)])
def test_the_general_kernel_gives_the_same_bits(cuda, logprobs):
    cases = [
        mixed_batch(12, size, dtype, kind) | {"logprobs": logprobs}
        for size, dtype, kind in itertools.product((1000, 50257, 151936), DTYPES, KINDS)
    ]
    expected = [fields(verify(case)) for case in cases]
    with only_general_kernels():
        assert [fields(verify(case)) for case in cases] == expected


@dataclasses.dataclass(frozen=True)
class AsAmpere(spec.Target):
    """The code written for sm_80, assembled for the GPU at hand."""

    def nvcc_flags(self):
        return (*spec.NVCC_FLAGS, f"-gencode=arch=compute_80,code=sm_{self.arch}")


def test_the_code_for_sm_80(cuda, monkeypatch, unload):
    cases = [mixed_batch(12, size, torch.bfloat16, kind) for size in SIZES for kind in KINDS]
    heads = [made_up_head(40000, 1160, rows, torch.bfloat16) for rows in (1, 17, 33, 70, 250)]

    def results():
        rows = [case["target_logits"][0] for case in cases[:: len(KINDS)]]
        lists = [x for w, bias, states in heads for x in DraftHead(w, bias)(states)]
        return [verify(c).tokens for c in cases] + [softmax(x, 0.7, True) for x in rows] + lists

    expected = results()
    target = AsAmpere(libraries.target_of(cuda).arch)
    monkeypatch.setattr(libraries, "target_of", lambda device: target)
    builder = loader.Prebuilder(abi.SOURCES, target, cache.Cache(settings.cache_dir()))
    tuned = modules.VARIANTS["verify"].tuned()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(builder.build, [cubin for cubin in tuned if "bfloat16" in cubin.name]))
    unload()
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
    settings = {"seed": 7, "offset": 0, "top_k": 50, "top_p": 0.9}
    tokens = s.verify_chain(x, x[:, :1].argmax(-1), x[:, 1:], **settings).tokens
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
    tokens, parents = torch.stack([ids[::2], ids[::2]], 1), torch.tensor([-1, 0])
    for draft, drafting in ((None, None), (pairs, "with_replacement")):
        result = verify_tree(pairs, tokens, parents, draft, drafting=drafting, top_p=0.9)
        assert torch.equal(result.tokens.flatten(), ids.int())
    assert torch.equal(draw_children(pairs, torch.arange(2), 1, drafting=None).flatten(), ids.int())
    probs = softmax(pairs)
    given = flashinfer.chain_speculative_sampling(probs[:, :1], ids[::2, None], probs)[0]
    assert torch.equal(given.flatten(), ids.int())
    del logits, pairs, draft, probs
    torch.cuda.empty_cache()
