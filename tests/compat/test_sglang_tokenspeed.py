"""The two libraries whose calls write into the caller's tensors, node by node."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oracle
import peer_inputs as inputs
from helpers import INF, NAN, P, Q, follows, misaligned, random_parents, schedule
from peer_inputs import OUTPUTS, UNTOUCHED
from specdec_jit.compat import sglang, tokenspeed
from toy import Toy

_ = UNTOUCHED
sample_tree = sglang.tree_speculative_sampling_target_only
sample_chain = tokenspeed.chain_speculative_sampling_target_only


def written(call):
    return [call[name].tolist() for name in OUTPUTS]


def outputs_for(call, walks):
    """What a call should have written, given each request's path and last token."""
    (batch, nodes), width = call["candidates"].shape, call["accept_index"].shape[1]
    predicts, rows = [_] * (batch * nodes), []
    for b, (path, last) in enumerate(walks):
        for node, token in zip(
            path, [*call["candidates"][b, path[1:]].tolist(), last], strict=True
        ):
            predicts[b * nodes + node] = token
        rows.append([b * nodes + node for node in path] + [_] * (width - len(path)))
    return [predicts, rows, [len(path) - 1 for path, last in walks]]


def one_level(law, children, coin, last_coin):
    """A root with this distribution and these children, whose own rows all favour id 0."""
    nodes = len(children) + 1
    probs = torch.tensor([[law, *[[1.0] + [0.0] * (len(law) - 1)] * len(children)]])
    parents = torch.tensor([-1] + [0] * len(children))
    return inputs.sglang_tree(parents, torch.tensor([[0, *children]])) | {
        "uniform_samples": torch.full((1, nodes), coin),
        "uniform_samples_for_final_sampling": torch.tensor([last_coin]),
        "target_probs": probs,
        "draft_probs": torch.zeros_like(probs),
    }


def as_chain(call):
    return {k: v for k, v in call.items() if not k.startswith("retrive")}


def test_the_greedy_examples(device):
    call = inputs.sglang_tree(
        torch.tensor([-1, 0, 0, 1, 2]), torch.tensor([[9, 11, 12, 13, 14]]), 3
    )
    assert not sglang.verify_tree_greedy(**call, target_predict=torch.tensor([[12, 0, 14, 0, 15]]))
    assert written(call) == [[12, _, 14, _, 15], [[0, 2, 4]], [2]]

    call = inputs.node_outputs(2, 4) | {"candidates": torch.tensor([[9, 5, 6, 7]] * 2).int()}
    picks = torch.tensor([[5, 6, 7, 1], [5, 8, 7, 1]])
    tokenspeed.verify_chain_greedy(**call, target_predict=picks, batch_size=2, num_draft_tokens=4)
    assert written(call) == [[5, 6, 7, 1, 5, 8, _, _], [[0, 1, 2, 3], [4, 5, _, _]], [3, 1]]


@given(nodes=st.sampled_from([1, 2, 9, 32, 33, 70]), width=st.sampled_from([1, 4, 32, 99]))
def test_greedy_chains_of_every_length(device, nodes, width):
    picks = torch.randint(9, (nodes + 1, nodes))
    tokens = picks.roll(1, 1) + torch.eye(nodes + 1, nodes).long()  # request b differs at node b
    picks[1, 0] = tokens[1, 1 % nodes] = -5  # which is no token, so it ends the chain with id 0
    call = inputs.node_outputs(nodes + 1, nodes) | {"candidates": tokens.int()}
    call["accept_index"] = torch.full((nodes + 1, width), _, dtype=torch.int32)
    tokenspeed.verify_chain_greedy(
        **call, target_predict=picks, batch_size=nodes + 1, num_draft_tokens=nodes
    )
    paths = [list(range(min(b or nodes, width))) for b in range(nodes + 1)]
    walks = [(path, max(picks[b, path[-1]].item(), 0)) for b, path in enumerate(paths)]
    assert written(call) == outputs_for(call, walks)


@given(nodes=st.sampled_from([1, 2, 9, 70, 1024]), width=st.sampled_from([1, 2, 4, 2000]))
def test_greedy_trees(device, nodes, width):
    parents, (tokens, picks) = random_parents(nodes), torch.randint(2, (2, 3, nodes))
    call = inputs.sglang_tree(parents, tokens, width)
    sglang.verify_tree_greedy(**call, target_predict=picks)
    walks = []
    for held, picked in zip(tokens.tolist(), picks.tolist(), strict=True):
        path = oracle.match_path(lambda n, depth, p=picked: p[n], held, parents.tolist())[0][:width]
        walks.append((path, picked[path[-1]]))
    assert written(call) == outputs_for(call, walks)


@given(
    nodes=st.sampled_from([1, 2, 12, 40]),
    size=st.sampled_from([3, 33, 1025, 9001]),
    width=st.sampled_from([None, 1, 3]),
    thresholds=st.sampled_from([(1.0, 1.0), (0.3, 1.0), (1.0, 0.6), (0.0, 0.0)]),
)
def test_sampled_trees_follow_their_coins(device, nodes, size, width, thresholds):
    parents = random_parents(nodes)
    call = inputs.sglang_sampling(4, parents, size, width)
    call["target_probs"] = misaligned(call["target_probs"])
    sample_tree(**call, threshold_single=thresholds[0], threshold_acc=thresholds[1])
    walks, noted = [], torch.zeros_like(call["draft_probs"])
    for b, laws in enumerate(call["target_probs"]):
        *walk, rejected = oracle.target_only_path(
            *(laws, call["candidates"][b].tolist(), parents.tolist(), call["uniform_samples"][b]),
            *(call["uniform_samples_for_final_sampling"][b], (width or nodes) - 1, *thresholds),
        )
        walks.append(walk)
        for cell in rejected:
            noted[b][cell] = laws[cell]
    assert written(call) == outputs_for(call, walks)
    assert torch.equal(call["draft_probs"], noted)


@given(drafts=st.sampled_from([0, 1, 5]), size=st.sampled_from([2, 1000, 40001]), q=st.booleans())
def test_sampled_chains_follow_their_coins(device, drafts, size, q):
    call = inputs.tokenspeed_sampling(4, drafts, size, q)
    sample_chain(**call)
    walks = []
    for b, laws in enumerate(call["target_probs"]):
        tokens = call["candidates"][b].tolist()
        coins = call["uniform_samples"][b], call["uniform_samples_for_final_sampling"][b]
        walks.append(
            oracle.token_rule_path(laws, call["draft_probs"][b], tokens, *coins)
            if q
            else oracle.target_only_path(laws, tokens, range(-1, drafts), *coins, drafts)[:2]
        )
    assert written(call) == outputs_for(call, walks)


@pytest.mark.parametrize(("threshold", "is_exact"), [(1.0, True), (0.8, False)])
def test_the_text_follows_the_target_even_if_siblings_repeat(device, threshold, is_exact):
    toy, batch, parents = Toy(), 60_000, [-1, 0, 0, 0, 1, 1, 2, 4]
    tokens, prefixes = toy.draft_trees(
        torch.zeros(batch).long(),
        parents,
        lambda logits, count, node: logits.softmax(-1).multinomial(count, replacement=True),
    )
    probs = toy.target[prefixes].softmax(-1)
    call = inputs.sglang_tree(torch.tensor(parents), tokens) | inputs.coins(batch, len(parents))
    sample_tree(
        **call, target_probs=probs, draft_probs=torch.zeros_like(probs), threshold_acc=threshold
    )
    assert follows(toy.complete(inputs.emitted_by(call)), toy.joint_law()) == is_exact


@pytest.mark.parametrize(
    ("law", "children", "coin", "last_coin", "text"),
    [
        ([0.2, 0.3, 0.5], [1, 2], 0.2, 0.5, [1, 0]),
        ([0.2, 0.3, 0.5], [1, 2], 0.6, 0.5, [2, 0]),
        ([0.2, 0.3, 0.5], [1, 2], 0.9, 0.99, [0]),
        ([0.0, 1.0, 0.0], [0], 0.0, 0.0, [1]),
        ([0.1] * 10 + [0.0] * 90, [], 0.0, 1 - 2**-24, [9]),
        ([0.1] * 10 + [0.0] * 90, [], 0.0, NAN, [9]),
        ([0.0] * 70 + [0.5, 0.5], [], 0.0, 0.0, [70]),
        ([1 - 2**-20, 0.0, 2**-21, 2**-21], [0], 1 - 2**-24, 0.6, [3]),
        ([0.0, 0.4995, 0.4995, 0.0], [1, 2], 0.9999, 0.7, [2, 0]),
        ([NAN, 0.5, 0.5], [0, 1], 0.2, 0.0, [1, 0]),
        ([0.5, 0.5], [-1, 2, 2**40, 1], 0.2, 0.0, [1, 0]),
        ([0.0, 0.0], [0, 1], 0.2, 0.5, [0]),
        ([NAN, NAN], [0, 1], 0.2, 0.5, [0]),
        ([0.0, INF], [0], 0.2, 0.5, [0]),
    ],
)
def test_coins_and_rows_at_their_edges(device, law, children, coin, last_coin, text):
    call = one_level(law, children, coin, last_coin)
    sample_tree(**call)
    assert [token for token in inputs.emitted_by(call)[0].tolist() if token >= 0] == text


def test_the_largest_vocabulary(device):
    law = torch.zeros(2**22).index_fill(0, torch.tensor([5, 2**21 + 1, 2**22 - 1]), 1 / 3)
    call = inputs.node_outputs(3, 1) | inputs.coins(3, 1) | {"candidates": torch.zeros(3, 1).int()}
    call["uniform_samples_for_final_sampling"] = torch.tensor([0.1, 0.5, 0.9])
    sample_chain(**call, target_probs=law.expand(3, 1, -1))
    assert call["predicts"].tolist() == [5, 2**21 + 1, 2**22 - 1]


def test_a_coin_equal_to_p_passes_only_in_tokenspeed(device):
    tree, chain = (one_level([0.5, 0.5], [1], 0.5, 0.9) for _ in range(2))
    sample_tree(**tree), sample_chain(**as_chain(chain))
    assert (tree["accept_token_num"].item(), chain["accept_token_num"].item()) == (0, 1)


def test_tokenspeed_takes_draft_probs_off_the_row_of_a_rejection(device):
    call = one_level(P, [3], 0.9, 0.1)
    call["draft_probs"][0, 0, 0] = 0.7
    sample_chain(**as_chain(call))
    assert written(call) == [[1, _], [[0, _]], [0]]
    assert call["draft_probs"][0, 0].tolist() == pytest.approx([0.7, 0, 0, 0.05])


@pytest.mark.parametrize(
    ("p", "q", "coin", "text"),
    [
        (P, Q, 0.49, [2, 0]),
        (P, Q, 0.51, [1]),
        (P, [0.1, 0.2, 2.0, 0.4], 0.0, [2]),  # no proposal, so the last coin meets p itself
        (P, [0.1, 0.2, NAN, 0.4], 0.0, [1]),
        (P, [0.5, 0.5, 0.0, 0.0], 0.99, [2, 0]),
        ([0.0, 1.0, 0.0, 0.0], [0.0, 0.0, 0.0, 1.0], 0.0, [1]),
        ([0.0, 0.4995, 0.4995, 0.0], [0.0, 0.5, 0.5, 0.0], 0.9999, [2]),
    ],
)
def test_tokenspeeds_token_rule_at_its_edges(device, p, q, coin, text):
    call = as_chain(one_level(p, [2], coin, 0.9)) | {"draft_probs": torch.tensor([[q, q]])}
    sample_chain(**call, use_draft_prob=True, reject_draft_prob_threshold=1.5)
    assert [token for token in inputs.emitted_by(call)[0].tolist() if token >= 0] == text


def test_a_link_may_lead_to_an_earlier_node(device):
    call = inputs.sglang_tree(torch.tensor([-1, 0, 0]), torch.tensor([[9, 4, 5]]))
    call["retrive_next_token"] = torch.tensor([[2, -1, -1]])
    call["retrive_next_sibling"] = torch.tensor([[-1, -1, 1]])
    sglang.verify_tree_greedy(**call, target_predict=torch.tensor([[4, 7, 8]]))
    assert written(call) == [[4, 7, _], [[0, 1, _]], [1]]


@given(nodes=st.sampled_from([2, 5, 40]))
def test_the_numbering_of_the_nodes_changes_nothing(device, nodes):
    call = inputs.sglang_sampling(6, random_parents(nodes), 5)
    new_of = torch.cat([torch.tensor([0]), torch.randperm(nodes - 1) + 1, torch.tensor([-1])])
    old_of = new_of[:-1].argsort()
    by_node = ("candidates", "uniform_samples", "target_probs", "draft_probs")
    renumbered = call | inputs.node_outputs(6, nodes) | {n: call[n][:, old_of] for n in by_node}
    for name in ("retrive_next_token", "retrive_next_sibling"):
        renumbered[name] = new_of[call[name][:, old_of]]
    sample_tree(**call), sample_tree(**renumbered)
    assert torch.equal(renumbered["predicts"].view(6, -1), call["predicts"].view(6, -1)[:, old_of])
    assert torch.equal(renumbered["draft_probs"], call["draft_probs"][:, old_of])
    assert torch.equal(inputs.emitted_by(renumbered), inputs.emitted_by(call))


@pytest.mark.parametrize("spare_rows", [0, 2])
def test_predicts_may_have_a_row_for_each_request(device, spare_rows):
    candidates, picks = torch.randint(2, (2, 30, 4))
    flat, by_request = inputs.node_outputs(30, 4), inputs.node_outputs(30, 4)
    by_request["predicts"] = torch.full((30 + spare_rows, 4), _).int()
    for call in flat, by_request:
        tokenspeed.verify_chain_greedy(*call.values(), candidates, picks, 30, 4)
    by_request["predicts"] = by_request["predicts"][:30].flatten()
    assert written(by_request) == written(flat)


@given(nodes=st.sampled_from([1, 5, 40]))
def test_wild_links_and_ids_stay_within_their_request(device, nodes):
    call = inputs.sglang_sampling(3, random_parents(nodes), 5)
    sample_tree(**call)
    healthy = inputs.emitted_by(call)
    call |= inputs.node_outputs(3, nodes)
    for name in ("candidates", "retrive_next_token", "retrive_next_sibling"):
        call[name][1] = torch.randint(-3, nodes + 3, (nodes,))
    sample_tree(**call)
    text = inputs.emitted_by(call)
    assert torch.equal(text[::2], healthy[::2])
    assert (text[1] >= 0).sum() == call["accept_token_num"][1] + 1 and text.max() < 5


@pytest.mark.parametrize(
    ("name", "change", "error"),
    [
        ("predicts", lambda x: x[:-1], ValueError),
        ("predicts", lambda x: x.long(), TypeError),
        ("accept_index", lambda x: x[:, :0], ValueError),
        ("accept_token_num", lambda x: x[:1].expand(3), ValueError),
        ("candidates", lambda x: x.float(), TypeError),
        ("retrive_index", lambda x: x[0], ValueError),
        ("retrive_next_sibling", lambda x: None, TypeError),
        ("uniform_samples", lambda x: x[:, 1:], ValueError),
        ("uniform_samples_for_final_sampling", lambda x: x.half(), TypeError),
        ("target_probs", lambda x: x.bfloat16(), TypeError),
        ("target_probs", lambda x: x.mT.contiguous().mT, ValueError),
        ("draft_probs", lambda x: x[..., 1:], ValueError),
        ("threshold_acc", lambda x: 1.5, ValueError),
    ],
)
def test_a_bad_argument_is_named(device, name, change, error):
    call = inputs.sglang_sampling(3, torch.tensor([-1, 0, 0]), 10)
    with pytest.raises(error, match=f"^{name} "):
        sample_tree(**call | {name: change(call.get(name))})


def test_tokenspeeds_own_arguments_are_checked(device):
    call = inputs.tokenspeed_sampling(2, 2, 10, True)
    with pytest.raises(ValueError, match="draft_probs is required with use_draft_prob"):
        sample_chain(**call | {"draft_probs": None})
    with pytest.raises(ValueError, match="reject_draft_prob_threshold"):
        sample_chain(**call | {"reject_draft_prob_threshold": 0.5})
    with pytest.raises(ValueError, match="batch_size"):
        tokenspeed.verify_chain_greedy(*map(call.get, OUTPUTS), *[call["candidates"]] * 2, 3, 3)


def test_an_empty_batch(device):
    call = inputs.tokenspeed_sampling(0, 2, 10, True)
    sample_chain(**call)
    assert written(call) == [[], [], []]


def test_tokenspeeds_softmax_flattens_its_temperature(device):
    logits = torch.randn(4, 100).bfloat16()
    probs = tokenspeed.softmax(logits, torch.full((2, 2), 0.5))
    torch.testing.assert_close(probs, oracle.law(logits, 0.5).float())


@pytest.mark.gpu
@pytest.mark.parametrize("warps", [1, 3, 32])
def test_the_size_of_a_block_changes_nothing(cuda, warps):
    call = inputs.sglang_sampling(300, random_parents(6), 40001)
    sample_tree(**call)
    again = call | inputs.node_outputs(300, 6)
    with schedule(warps=warps):
        sample_tree(**again)
    assert written(again) == written(call)
