"""Against other libraries' real kernels, where they are installed."""

import inspect

import pytest
import torch

import peer_inputs as inputs
from bench.adapters import peer_module
from helpers import (
    DTYPES,
    INF,
    TRIALS,
    P,
    Q,
    chains,
    draw,
    each_tensor,
    follows,
    links_of,
    random_parents,
    repeated,
)
from specdec_jit import parents_from_links, verify_tree
from specdec_jit.compat import flashinfer, sglang, tokenspeed, vllm
from toy import Toy

pytestmark = pytest.mark.gpu

LIBRARIES = flashinfer, sglang, tokenspeed, vllm
ADAPTERS = [getattr(library, name) for library in LIBRARIES for name in library.__all__]


def name_of(adapter):
    return f"{adapter.__module__.split('.')[-1]}.{adapter.__name__}"


def peer_of(adapter):
    return getattr(pytest.importorskip(peer_module(name_of(adapter))), adapter.__name__)


def assert_same_effects(adapter, call):
    ours, theirs = (each_tensor(call, torch.clone) for _ in range(2))
    adapter(**ours), peer_of(adapter)(**theirs)
    tensors = [name for name, value in call.items() if isinstance(value, torch.Tensor)]
    assert [name for name in tensors if not torch.equal(ours[name], theirs[name])] == []
    return ours


def thinned(probs):
    """Without tokens so rare that rounding would decide between them."""
    return torch.nn.functional.normalize(probs * (probs > 1e-3), 1, -1)


@pytest.mark.parametrize("adapter", ADAPTERS, ids=name_of)
def test_the_arguments_have_the_same_names_order_and_defaults(adapter):
    ours, theirs = (inspect.signature(f).parameters for f in (adapter, peer_of(adapter)))
    assert list(ours) == list(theirs)
    optional = [name for name, p in theirs.items() if p.default is not p.empty]
    assert [ours[name].default for name in optional] == [theirs[name].default for name in optional]


@pytest.mark.parametrize("adapter", [flashinfer.softmax, tokenspeed.softmax])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [1000, 128256])
def test_softmax(cuda, adapter, dtype, size):
    logits = (torch.randn(9, size) * 3).to(dtype)
    logits[:, 5] = -INF
    for temperature in (None, 0.7, torch.rand(9) + 0.5):
        ours, theirs = (f(logits, temperature) for f in (adapter, peer_of(adapter)))
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-9)


@pytest.mark.parametrize(("nodes", "width"), [(1, 1), (2, 2), (9, 3), (32, 32), (200, 200)])
def test_greedy_trees(cuda, nodes, width):
    batch = 48
    logits, tokens = torch.randn(batch, nodes, 2), torch.randint(2, (batch, nodes))
    with torch.device("cpu"):
        links = torch.stack([links_of(random_parents(nodes)) for _ in range(batch)], 1)
    links = links.to(cuda).contiguous()
    call = inputs.sglang_tree(random_parents(nodes), tokens, width)
    call["retrive_next_token"], call["retrive_next_sibling"] = links
    call = assert_same_effects(
        sglang.verify_tree_greedy, call | {"target_predict": logits.argmax(-1)}
    )

    result = verify_tree(logits, tokens, parents_from_links(*links), temperature=0)
    rows = call["accept_index"]
    assert torch.equal(result.num_accepted.clamp(max=width - 1), call["accept_token_num"])
    assert torch.equal(result.nodes[:, :width], (rows % nodes).where(rows >= 0, -1))
    assert torch.equal(result.tokens[:, :width], inputs.emitted_by(call))


@pytest.mark.parametrize("nodes", [2, 5, 17])
def test_greedy_chains(cuda, nodes):
    candidates, picks = (torch.rand(2, 200, nodes) < 0.1).long()
    call = inputs.node_outputs(200, nodes) | {"batch_size": 200, "num_draft_tokens": nodes}
    call |= {"candidates": candidates.int(), "target_predict": picks}
    assert_same_effects(tokenspeed.verify_chain_greedy, call)


THRESHOLDS = [{}, {"threshold_single": 0.3, "threshold_acc": 0.7}]


@pytest.mark.parametrize("thresholds", THRESHOLDS)
@pytest.mark.parametrize(("size", "width"), [(1000, None), (1000, 3), (32001, None)])
def test_sampled_trees_with_the_same_coins(cuda, thresholds, size, width):
    call = inputs.sglang_sampling(40, random_parents(12), size, width)
    call["target_probs"] = thinned(call["target_probs"])
    assert_same_effects(sglang.tree_speculative_sampling_target_only, call | thresholds)


@pytest.mark.parametrize("thresholds", THRESHOLDS)
@pytest.mark.parametrize("q", [None, "taken off", "proposed"])
@pytest.mark.parametrize("size", [1000, 32001])
def test_sampled_chains_with_the_same_coins(cuda, thresholds, q, size):
    call = inputs.tokenspeed_sampling(60, 4, size, q == "proposed")
    call["target_probs"] = thinned(call["target_probs"])
    if q == "taken off":
        call["draft_probs"] = call["target_probs"] * torch.rand_like(call["target_probs"])
    if q == "proposed":
        call["draft_probs"][::7, 1] = 2.0
    assert_same_effects(tokenspeed.chain_speculative_sampling_target_only, call | thresholds)


def test_flashinfers_chains_have_the_same_law(cuda):
    toy, adapter = Toy(), flashinfer.chain_speculative_sampling
    call = inputs.flashinfer_chains(toy, TRIALS // 2, 3)
    q, p = repeated(Q, TRIALS // 4, 3).exp(), repeated(P, TRIALS // 4, 4).exp()
    for verify in (adapter, peer_of(adapter)):
        texts = toy.complete(verify(**call, seed=1, offset=0)[0])
        assert follows(texts, toy.joint_law()) and not follows(
            texts, toy.joint_law(temperature=1.1)
        )
        counters = torch.full((2, len(q)), 10).int()
        verify(q, draw(q).int(), p, *counters, seed=2, offset=0)
        assert follows(counters[0] - 10, [1, 3, 3, 1]) and follows(counters[1] - 10, [4, 2, 1, 1])


@pytest.mark.parametrize(
    ("filters", "laws"),
    [
        ({}, [P, Q]),
        ({"top_k": 3, "top_p": 0.75}, [[5, 3, 0, 0], [0, 0, 3, 4]]),
        ({"top_k": 2, "top_p": 0.55}, [[1, 0, 0, 0], [0, 0, 0, 1]]),
        ({"top_k": 2, "top_p": 0.55, "filter_apply_order": "joint"}, [[5, 3, 0, 0], [0, 0, 3, 4]]),
    ],
)
def test_flashinfers_samplers_have_the_same_law(cuda, filters, laws):
    adapter = (
        flashinfer.top_k_top_p_sampling_from_logits if filters else flashinfer.sampling_from_logits
    )
    logits, indices = torch.tensor([P, Q]).log(), torch.arange(TRIALS // 2).int() % 2
    for sampler in (adapter, peer_of(adapter)):
        tokens = sampler(logits, indices=indices, seed=1, offset=0, **filters)
        assert tokens.dtype == torch.int32
        assert follows(tokens[::2], laws[0]) and follows(tokens[1::2], laws[1])
        assert not follows(tokens[::2], laws[1])


@pytest.mark.parametrize("sampled", [False, True])
def test_vllms_greedy_requests_are_equal(cuda, sampled):
    made = chains(50, 4, 9001, sampled=sampled)
    made["draft_tokens"][::5, 2:] = -1
    tensors = (made[name] for name in ("target_logits", "draft_tokens", "draft_logits"))
    call = inputs.vllm_batch(*tensors, torch.randint(5, (50,)), 0.0, sharded=True)
    ours, theirs = (f(**call) for f in (vllm.rejection_sample, peer_of(vllm.rejection_sample)))
    assert [(x.dtype, x.shape) for x in ours] == [(x.dtype, x.shape) for x in theirs]
    assert torch.equal(ours[0], inputs.vllm_text(*theirs)) and torch.equal(ours[1], theirs[1])


@pytest.mark.parametrize("kind", ["fixed", "token", "block"])
def test_vllms_sampled_requests_have_the_same_law(cuda, kind):
    toy, counts = Toy(), []
    call = inputs.vllm_toy_batch(toy, TRIALS // 10, kind != "fixed")
    for verify in (vllm.rejection_sample, peer_of(vllm.rejection_sample)):
        outputs = verify(**call, use_block_verification=kind == "block")
        texts = toy.complete(inputs.vllm_text(*outputs), temperature=0.7)
        assert follows(texts, toy.joint_law(temperature=0.7))
        assert not follows(texts, toy.joint_law())
        counts.append(outputs[1].double())
    gap = counts[0] - counts[1]
    assert gap.mean().abs() < 4 * gap.std() / len(gap) ** 0.5
