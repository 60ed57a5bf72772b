"""What `verify_tree` does with particular inputs."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oracle
from helpers import (
    DRAFTINGS,
    DTYPES,
    NAN,
    chains,
    fields,
    mixed_filters,
    random_parents,
    repeated,
    trees,
)
from specdec_jit import Finish, Status, sample, verify_chain, verify_tree

shapes = {
    "nodes": st.sampled_from([1, 2, 7, 33, 70]),
    "size": st.sampled_from([6, 1024, 3001]),
    "dtype": st.sampled_from(DTYPES),
}


def padded(values, length):
    return values + [-1] * (length - len(values))


@given(**shapes)
def test_fixed_trees_never_change_the_text(device, nodes, size, dtype):
    parents, settings = random_parents(nodes), mixed_filters(5)
    arguments = trees(5, parents, size, dtype)
    tokens = arguments["tokens"]
    tokens[torch.rand(tokens.shape) < 0.1] = -1
    result = verify_tree(**arguments, **settings)
    for b in range(5):
        own = {name: value[b : b + 1] for name, value in settings.items()}

        def pick(node, depth, b=b, own=own):
            row, seed = arguments["target_logits"][b, node, None], arguments["seed"][b, None]
            return sample(row, seed=seed, offset=arguments["offset"][b] + depth, **own).item()

        path, last = oracle.match_path(pick, tokens[b].tolist(), parents.tolist())
        assert result.nodes[b].tolist() == padded(path, nodes)
        assert result.tokens[b].tolist() == padded([*tokens[b, path[1:]].tolist(), last], nodes)
        assert (result.num_accepted[b], result.status[b]) == (len(path) - 1, 0)


@given(**shapes, filters=st.sampled_from([{}, {"top_k": 3}, {"min_p": 0.05}]))
def test_typical_acceptance_takes_the_longest_plausible_path(device, nodes, size, dtype, filters):
    parents = random_parents(nodes)
    arguments = trees(3, parents, size, dtype)
    result = verify_tree(
        **arguments, rule="typical", typical_threshold=0.2, typical_alpha=0.3, **filters
    )
    for b, tokens in enumerate(arguments["tokens"].tolist()):
        laws = oracle.law(arguments["target_logits"][b], **filters).cpu()
        path, _ = oracle.typical_path(laws, tokens, parents.tolist(), 0.2, 0.3)
        assert result.nodes[b].tolist() == padded(path, nodes)
        assert laws[path[-1], result.tokens[b, len(path) - 1].item()] > 0


@pytest.mark.parametrize("drafting", [None, *DRAFTINGS])
@pytest.mark.parametrize("rule", ["token", "block"])
def test_a_tree_with_one_branch_is_a_chain(device, drafting, rule):
    arguments = chains(40, 4, 2000, sampled=bool(drafting)) | mixed_filters(40)
    arguments |= {"rule": rule, "logprobs": True, "max_tokens": torch.arange(40) % 9}
    expected = fields(verify_chain(**arguments))
    tokens = torch.nn.functional.pad(arguments.pop("draft_tokens"), (1, 0), value=-9)
    if drafting:
        arguments["draft_logits"] = torch.nn.functional.pad(
            arguments["draft_logits"], (0, 0, 0, 1), value=NAN
        )
    result = verify_tree(**arguments, tokens=tokens, parents=torch.arange(-1, 4), drafting=drafting)
    assert fields(result) == expected | {"nodes": result.nodes.tolist()}


def test_a_path_its_logprobs_and_a_stop_on_it(device):
    logits = torch.eye(20)[torch.tensor([[12, 0, 14, 0, 15]])] * torch.arange(1, 6)[:, None]
    inputs = logits, torch.tensor([[9, 11, 12, 13, 14]]), torch.tensor([-1, 0, 0, 1, 2])
    result = verify_tree(*inputs, temperature=0, logprobs=True)
    assert result.nodes.tolist() == [[0, 2, 4, -1, -1]]
    assert result.tokens.tolist() == [[12, 14, 15, -1, -1]]
    torch.testing.assert_close(result.logprobs[0, :3], logits[0, ::2].log_softmax(-1).amax(-1))
    stopped = verify_tree(*inputs, temperature=0, stop_tokens=torch.tensor([12]))
    assert (stopped.nodes[0, :3].tolist(), stopped.finish.item()) == ([0, 2, -1], Finish.STOP)


@pytest.mark.parametrize("rule", ["token", "block"])
def test_packed_trees_of_different_sizes(device, rule):
    arguments = trees(4, random_parents(9), 500, drafting="without_replacement") | {"rule": rule}
    sizes = torch.tensor([1, 9, 4, 6])
    exists = torch.arange(9) < sizes[:, None]
    expected = verify_tree(**arguments | {"tokens": arguments["tokens"].masked_fill(~exists, -1)})
    packed = arguments | {"target_logits": arguments["target_logits"][exists]}
    cu_rows = torch.nn.functional.pad(sizes.cumsum(0), (1, 0))
    assert fields(verify_tree(**packed, cu_rows=cu_rows)) == fields(expected)


@pytest.mark.parametrize(
    ("drafting", "rule"), [(None, "token"), (None, "typical"), *((d, "block") for d in DRAFTINGS)]
)
@pytest.mark.parametrize("shape", ["deep", "wide"])
def test_the_largest_trees(device, drafting, rule, shape):
    size = 1100
    parents = torch.arange(-1, 1023).clamp(max=1023 if shape == "deep" else 0)
    logits = (torch.eye(size)[0] * 50).expand(1, 1024, size)
    tokens = torch.zeros(1, 1024).long() if shape == "deep" else torch.arange(1023, -1, -1)[None]
    draft = torch.zeros(1, 1024, size) if drafting else None
    result = verify_tree(
        logits, tokens, parents, draft, drafting=drafting, rule=rule, seed=0, offset=0
    )
    assert result.status.item() == 0
    assert result.nodes[0, result.num_accepted.item()] == 1023


@pytest.mark.parametrize(
    ("drafting", "rule"), [(None, "token"), (None, "typical"), ("mixed", "block")]
)
def test_malformed_trees_are_flagged(device, drafting, rule):
    parents = torch.tensor(
        [
            [-1, 0, 1],
            [-1, 2, 1],
            [-1, 0, 9],
            [-1, 1, 0],
            [0, 0, 1],
            [-1, 0, -1],
            [-1, 0, 2**32],
            [-1, 0, 77],
        ]
    )
    tokens = torch.ones(8, 3).int()
    tokens[7, 2] = -1  # an unused node may hold anything
    logits = repeated([0, 1], 8, 3)
    result = verify_tree(
        logits, tokens, parents, logits if drafting else None, drafting=drafting, rule=rule
    )
    assert result.status.tolist() == [0] + [Status.BAD_TREE] * 6 + [0]
    assert result.num_accepted.tolist() == [2, 0, 1, 1, 2, 1, 1, 1]


def test_a_wild_id_leaves_out_its_node_alone(device):
    result = verify_tree(
        repeated([0, 1], 1, 3), torch.tensor([[0, 2, 1]]), torch.tensor([-1, 0, 0])
    )
    assert (result.status.item(), result.nodes.tolist()) == (Status.BAD_TOKEN, [[0, 2, -1]])


@pytest.mark.parametrize("drafting", ["without_replacement", "mixed"])
def test_a_repeated_sibling_cannot_have_been_drawn_as_declared(device, drafting):
    inputs = repeated([0, 1, 0], 1, 3), torch.zeros(1, 3).int(), torch.tensor([-1, 0, 0])
    result = verify_tree(*inputs, torch.zeros(1, 3, 3), drafting=drafting)
    assert (result.status.item(), result.tokens.tolist()) == (Status.BAD_DRAFT, [[1, -1, -1]])
