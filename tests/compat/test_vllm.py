import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import DTYPES, TRIALS, capture, chains, draw, follows, repeated
from peer_inputs import vllm_batch, vllm_toy_batch
from specdec_jit import verify_chain
from specdec_jit.compat.vllm import rejection_sample
from toy import Toy


def small(drafts=((5, 2, 7),) * 2, **more):
    logits = torch.eye(10)[torch.tensor([[5, 2, 7, 8]] * 2)] * 50
    return vllm_batch(logits, torch.tensor(drafts), logits[:, :3], **more)


def test_ragged_rows_and_placeholders(device):
    tokens, counts = rejection_sample(**small(lengths=torch.tensor([3, 0])))
    assert (tokens.dtype, counts.dtype) == (torch.int64, torch.int32)
    assert (tokens.tolist(), counts.tolist()) == ([[5, 2, 7, 8], [5, -1, -1, -1]], [4, 1])
    assert rejection_sample(**small([[5, -1, 7], [5, 2, -1]]))[1].tolist() == [2, 3]


@given(
    drafts=st.sampled_from([0, 1, 4, 40]),
    dtype=st.sampled_from(DTYPES),
    kind=st.sampled_from(["fixed", "token", "block"]),
    sharded=st.booleans(),
)
def test_it_is_verify_chain_at_each_requests_seed_and_position(
    device, drafts, dtype, kind, sharded
):
    made = chains(6, drafts, 300, dtype, sampled=kind != "fixed")
    lengths, heat = torch.randint(drafts + 1, (6,)), torch.tensor([0, 0.5, 1, 2, 0, 1])
    target, tokens, draft = made["target_logits"], made["draft_tokens"], made["draft_logits"]
    call = vllm_batch(target, tokens, draft, lengths, heat, sharded)
    sampled, counts = rejection_sample(**call, use_block_verification=kind == "block")
    expected = verify_chain(
        *(target, tokens.where(torch.arange(drafts) < lengths[:, None], -1), draft),
        temperature=heat,
        seed=call["seed"][call["idx_mapping"]],
        offset=call["pos"][call["cu_num_logits"][:-1]] + 1,
        rule="block" if kind == "block" else "token",
    )
    assert sampled.tolist() == expected.tokens.tolist()
    assert torch.equal(counts, expected.num_accepted + 1)


@pytest.mark.parametrize("kind", ["fixed", "token", "block"])
def test_the_text_follows_the_target(device, kind):
    toy = Toy()
    call = vllm_toy_batch(toy, TRIALS // 4, kind != "fixed", sharded=kind == "block")
    texts = toy.complete(
        rejection_sample(**call, use_block_verification=kind == "block")[0], temperature=0.7
    )
    assert follows(texts, toy.joint_law(temperature=0.7))
    call["target_logits"] /= 0.7
    twice = toy.complete(rejection_sample(**call)[0], temperature=0.7)
    assert not follows(twice, toy.joint_law(temperature=0.7))


def test_requests_may_share_a_row_of_the_cache_or_have_none(device):
    logits = torch.randn(3, 2, 500)
    call = vllm_batch(logits, logits[:, :1].argmax(-1), logits[:, :1], sharded=True)
    slots, mapping = call["idx_mapping"], call["draft_logits_cache"].row_mapping
    call["draft_sampled"][3] = -1
    expected = rejection_sample(**call)[0]
    mapping[slots[1]], mapping[slots[2]] = mapping[slots[0]].item(), -1
    tokens = rejection_sample(**call)[0]
    call["draft_sampled"][5] = -1
    assert torch.equal(tokens[:2], expected[:2])
    assert torch.equal(tokens[2], rejection_sample(**call | {"draft_logits_cache": None})[0][2])


@pytest.mark.parametrize("temperature", [0.0, 0.7])
def test_a_narrower_cache_does_not_cut_the_target(device, temperature):
    logits = torch.randn(50, 2, 1100).index_fill(2, torch.tensor([1050]), 50)
    draft = logits[:, :1, :1000]
    call = vllm_batch(logits, draft.argmax(-1), draft, temperature=temperature)
    assert rejection_sample(**call)[0].tolist() == [[1050, -1]] * 50


def test_a_wider_cache_never_gives_an_id_that_the_target_lacks(device):
    draft = torch.randn(400, 2, 12)
    tokens = draw((draft[:, :1] / 0.7).softmax(-1))
    sampled, _ = rejection_sample(**vllm_batch(draft[..., :10], tokens, draft))
    assert tokens.max() == 11 and sampled.max() == 9


@pytest.mark.parametrize("is_block", [False, True])
def test_drafts_may_have_a_temperature_of_their_own(device, is_block):
    law, count = [0.5, 0.3, 0.2], 20_000
    logits = repeated(law, count, 2)
    call = vllm_batch(logits, draw((logits[:, :1] / 0.5).softmax(-1)), logits, temperature=1.0)
    call |= {"use_block_verification": is_block}
    assert follows(
        rejection_sample(**call, draft_temperature=call["temperature"] / 2)[0][:, 0], law
    )
    assert not follows(rejection_sample(**call)[0][:, 0], law)


@pytest.mark.parametrize("name", ["cu_num_logits", "idx_mapping"])
@pytest.mark.parametrize("value", [-5, 99])
def test_a_wild_index_stays_within_its_request(device, name, value):
    call = small()
    call[name][0] = value
    tokens, counts = rejection_sample(**call)
    assert tokens[1].tolist() == [5, 2, 7, 8] and counts[0] == 1 and tokens[0, 0] in (0, 5)


@pytest.mark.parametrize(
    "option",
    [
        {"synthetic_conditional_rates": torch.ones(3)},
        {"use_fp64": True},
        {"watermark_key": 0},
        {"contexts": torch.zeros(8, 1)},
        {"fly_window_size": 2},
        {"num_speculative_steps": -1},
        {"pos": torch.zeros(3).long()},
        {"seed": torch.zeros(2).long()},
        {"idx_mapping": torch.zeros(3).int()},
        {"cu_num_logits": torch.zeros(0).int()},
    ],
    ids=lambda option: next(iter(option)),
)
def test_what_cannot_be_honoured_is_named(option):
    with pytest.raises(ValueError, match=f"^{next(iter(option))} "):
        rejection_sample(**small() | option)


@pytest.mark.gpu
def test_it_can_be_captured_and_so_never_waits(cuda):
    call = small()
    graph, (tokens, _) = capture(lambda: rejection_sample(**call))
    graph.replay()
    assert tokens.tolist() == [[5, 2, 7, 8]] * 2
