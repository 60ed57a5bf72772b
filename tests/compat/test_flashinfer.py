import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oracle
from helpers import DTYPES, NAN, TRIALS, P, Q, capture, draw, follows, repeated
from peer_inputs import flashinfer_chains
from specdec_jit import sample
from specdec_jit.compat import flashinfer
from toy import Toy

verify = flashinfer.chain_speculative_sampling
filtered = flashinfer.top_k_top_p_sampling_from_logits


def pass_fail_pass():
    hot = torch.eye(10)
    return hot[None, [4, 7, 2]], torch.tensor([[4, 7, 2]]), hot[None, [4, 9, 2, 0]]


def test_the_two_counters(device):
    assert [x.tolist() for x in verify(*pass_fail_pass())] == [[[4, 9, -1, -1]], [2], [1]]
    counters = torch.tensor([[10], [20]]).int().unbind()
    returned = verify(*pass_fail_pass(), *counters)[1:]
    assert [x.item() for x in counters] == [12, 21]
    assert all(a is b for a, b in zip(returned, counters, strict=True))
    with pytest.raises(TypeError, match="maybe_output_emitted_draft_token_num must be int32"):
        verify(*pass_fail_pass(), None, torch.zeros(1).long())


@pytest.mark.parametrize("dtype", DTYPES)
def test_any_dtype_and_layout(device, dtype):
    q, tokens, p = pass_fail_pass()
    assert verify(q.to(dtype), tokens, p.to(dtype).mT.contiguous().mT)[0].tolist() == [
        [4, 9, -1, -1]
    ]


def test_a_placeholder_or_wild_draft_ends_its_chain(device):
    q, _, p = (x.expand(3, *x.shape[1:]) for x in pass_fail_pass())
    tokens = torch.tensor([[4, -1, -1], [10, -1, -1], [4, 2**33 + 9, -7]])
    assert verify(q, tokens, p)[0].tolist() == [[4, 9, -1, -1], [4, -1, -1, -1], [4, 9, -1, -1]]
    assert verify(q[:, :0], tokens[:, :0], p[:, :1])[0].tolist() == [[4]] * 3


@pytest.mark.parametrize("honest", [True, False])
def test_the_text_follows_the_target(device, honest):
    toy = Toy()
    call = flashinfer_chains(toy, TRIALS // 2, 3)
    if not honest:
        call["draft_probs"] = (call["draft_probs"].log() * 1.2).softmax(-1)
    assert follows(toy.complete(verify(**call, seed=1, offset=0)[0]), toy.joint_law()) == honest


def test_every_draft_takes_its_own_test(device):
    q, p = repeated(Q, TRIALS // 4, 3).exp(), repeated(P, TRIALS // 4, 4).exp()
    _, passed, emitted = verify(q, draw(q), p, seed=5, offset=8)
    binomial, geometric = [1, 3, 3, 1], [4, 2, 1, 1]
    assert follows(passed, binomial) and not follows(passed, geometric)
    assert follows(emitted, geometric)


def test_draws_over_a_long_row(device):
    law = torch.zeros(1100).index_put((torch.randperm(1100)[:60],), torch.rand(60))
    p = (law / law.sum()).expand(20_000, 1, -1)
    tokens = verify(p[:, :0], torch.zeros(len(p), 0).int(), p, seed=1, offset=0)[0]
    assert follows(tokens, law) and not follows(tokens, law**0.8)


def flat_sampler(kind, rows=6):
    p = torch.full((rows, 1, 1000), 1e-3)
    if kind == "chain":
        return lambda **more: verify(p[:, :0], p[:, :0, 0].int(), p, **more)[0][:, 0].tolist()
    return lambda **more: flashinfer.sampling_from_logits(p[:, 0], **more).tolist()


@pytest.mark.parametrize("kind", ["chain", "logits"])
def test_the_forms_of_randomness(device, kind):
    run, one = flat_sampler(kind), torch.ones(1).long()
    tokens = run(seed=7, offset=3)
    assert len(set(tokens)) > 3 and tokens != run(seed=7, offset=4) != run(seed=8, offset=4)
    assert run(seed=7 * one, offset=3 * one) == tokens
    assert run(seed=(7 * one).expand(6), offset=(3 * one).view(torch.uint64).expand(6)) == tokens
    assert run(seed=2**64 - 1, offset=0) == run(seed=-one, offset=0 * one)
    generator = torch.Generator(device).manual_seed(1)
    first, second = (run(seed=7, generator=generator) for _ in range(2))
    assert first != second and first == run(generator=generator.manual_seed(1))
    with pytest.raises(ValueError, match="seed and offset"):
        run(seed=7, offset=one)
    with pytest.raises(ValueError, match="seed must have shape"):
        run(seed=one.expand(2), offset=one)


def test_batch_invariant_draws_are_those_of_sample(device):
    logits, seed = torch.randn(6, 1000), torch.arange(6)
    more = {"seed": seed, "offset": seed + 9, "temperature": 0.5}
    expected, out = sample(logits, **more), torch.empty(6).int()
    assert flashinfer.sampling_from_logits(logits, batch_invariant=True, out=out, **more) is out
    assert torch.equal(out, expected)
    alone = {"seed": seed[4:5], "offset": seed[4:5] + 9, "temperature": 0.5}
    assert (
        flashinfer.sampling_from_logits(logits[4:5], batch_invariant=True, **alone) == expected[4]
    )
    with pytest.raises(ValueError, match="batch_invariant"):
        flashinfer.sampling_from_logits(logits, batch_invariant=True, seed=1, offset=0)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_indices_choose_rows_and_their_filters(device, dtype):
    logits, indices = torch.tensor([P, Q]).log(), torch.arange(TRIALS // 2, dtype=dtype) % 2
    seed = torch.full_like(indices, 3).long()
    tokens = filtered(logits, torch.tensor([2, 3]), 1.0, indices, seed=seed, offset=seed)
    assert tokens.dtype == dtype
    assert follows(tokens[::2], [5, 3, 0, 0]) and follows(tokens[1::2], [0, 2, 3, 4])
    assert not follows(tokens[1::2], [0, 0, 3, 4])
    wild = torch.tensor([1, -1, 2, 2**30], dtype=dtype)
    assert filtered(logits, 1, 1.0, wild).tolist() == [3, 0, 0, 0]


@pytest.mark.parametrize(("order", "kept"), [("top_k_first", [1, 0]), ("joint", [4, 3])])
def test_the_two_orders(device, order, kept):
    tokens = filtered(repeated([0.4, 0.3, 0.2, 0.1], 5000), 2, 0.5, None, order, seed=1, offset=0)
    assert follows(tokens, [*kept, 0, 0]) and not follows(tokens, [1, 1, 0, 0])


@given(
    dtype=st.sampled_from(DTYPES),
    top_k=st.sampled_from([1, 3, 8, 5000]),
    top_p=st.sampled_from([0.05, 0.4, 0.7]),
)
def test_the_joint_order_keeps_what_both_filters_keep(device, dtype, top_k, top_p):
    logits = torch.randn(1, 1100).index_copy(1, torch.randperm(1100)[:12], 8 + torch.rand(1, 12))
    logits = logits.to(dtype)
    kept = (oracle.law(logits, top_k=top_k) > 0) & (oracle.law(logits, top_p=top_p) > 0)
    tokens = filtered(logits, top_k, top_p, torch.zeros(400).int(), "joint", seed=1, offset=0)
    assert tokens.unique().tolist() == kept[0].nonzero().flatten().tolist()


def test_softmax(device):
    logits, out = torch.randn(3, 50).half(), torch.empty(3, 50).bfloat16()
    probs = flashinfer.softmax(logits, torch.full((3,), 0.5).half())
    torch.testing.assert_close(probs, oracle.law(logits, 0.5).float())
    assert flashinfer.softmax(logits, 0.5, batch_invariant=True, out=out) is out
    torch.testing.assert_close(out, probs.bfloat16())
    with pytest.raises(TypeError, match="temperature"):
        flashinfer.softmax(logits, True)


@pytest.mark.parametrize(
    "option",
    [
        {"filter_apply_order": "top_p_first"},
        {"return_logprob": True},
        {"return_kept_logprob": True},
        {"logprob_out": torch.empty(1)},
        {"kept_logprob_out": torch.empty(1)},
        {"indices": torch.zeros(1, 1).int()},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_option_that_cannot_be_honoured_is_named(option):
    with pytest.raises(ValueError, match=f"^{next(iter(option))} "):
        filtered(torch.zeros(1, 4), 2, 0.5, **option)


def test_check_nan(device):
    logits = torch.tensor([[0.0, NAN]])
    assert flashinfer.sampling_from_logits(logits).tolist() == [0]
    with pytest.raises(ValueError, match="NaN"):
        flashinfer.sampling_from_logits(logits, check_nan=True)


@pytest.mark.gpu
def test_each_replay_of_a_graph_draws_afresh(cuda):
    p, drafts = torch.full((8, 1, 1000), 1e-3), torch.zeros(8, 0).int()
    graph, tokens = capture(lambda: verify(p[:, :0], drafts, p)[0])
    assert len({(graph.replay(), *tokens.flatten().tolist()) for _ in range(5)}) == 5
