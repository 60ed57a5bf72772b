"""Masks, positions, conversions, compaction and extraction."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import specdec_jit as s
from helpers import links_of, pack, paths_of, random_parents

sizes = st.sampled_from([1, 2, 5, 32, 33, 100])


@given(size=sizes)
def test_masks_and_positions(device, size):
    parents = torch.stack([random_parents(size) for _ in range(3)])
    expected = torch.eye(size, dtype=torch.bool).repeat(3, 1, 1)
    for n in range(1, size):
        expected[:, n] |= expected[torch.arange(3), parents[:, n]]
    start = torch.tensor([7, 0, 2**33])
    assert torch.equal(s.tree_mask(parents), expected)
    assert torch.equal(s.tree_mask(parents.int(), packed=True), pack(expected))
    assert torch.equal(s.tree_mask(parents[1]), expected[1])
    depths = expected.sum(-1) - 1
    assert torch.equal(s.tree_positions(parents, start), start[:, None] + depths)
    assert torch.equal(s.tree_positions(parents[1], start), start[:, None] + depths[1])
    assert torch.equal(s.tree_positions(parents[1], 4), 4 + depths[1])


def test_a_malformed_tree_has_a_mask_all_the_same(device):
    assert s.tree_mask(torch.tensor([-1, 2, 1, 99]), packed=True).flatten().tolist() == [1, 2, 6, 8]


@given(size=sizes)
def test_paths_and_links_convert_back(device, size):
    parents = torch.stack([random_parents(size), torch.arange(-1, size - 1).clamp(max=0)]).int()
    paths = torch.stack([paths_of(row, size) for row in parents])
    assert torch.equal(s.parents_from_paths(paths, size), parents)
    assert torch.equal(s.parents_from_links(*torch.stack(list(map(links_of, parents)), 1)), parents)


def test_medusa_choices():
    parents, ranks = s.parents_from_choices([[0], [0, 0], [1], [0, 2], [1, 0], [0, 0, 0]])
    assert (parents.tolist(), ranks.tolist()) == ([-1, 0, 0, 1, 1, 2, 3], [-1, 0, 1, 0, 2, 0, 0])
    for choices in ([[0], [0]], [[]], [[-1, 0]], [[0.5]]):
        with pytest.raises(ValueError, match="choices"):
            s.parents_from_choices(choices)


def test_choices_imply_their_prefixes():
    parents, ranks = s.parents_from_choices([[0, 0, 0], np.array([0, 2]), [np.int64(1)]])
    assert (parents.tolist(), ranks.tolist()) == ([-1, 0, 0, 1, 1, 3], [-1, 0, 1, 0, 2, 0])


def test_compaction_keeps_the_accepted_path(device):
    nodes = torch.tensor([[0, 2, 4, -1, -1], [0, -1, -1, -1, -1], [0, 1, 2, 3, 4]]).int()
    cache = torch.arange(30)
    moves = s.compaction(nodes, torch.tensor([3, 10, 20]))
    cache[moves.destination] = cache[moves.source]
    assert cache.tolist() == [0, 1, 2, 3, 5, 7, *range(6, 30)]
    assert moves.last_row.tolist() == [4, 5, 14]
    assert s.compaction(nodes, cu_rows=torch.tensor([0, 5, 6, 11])).last_row.tolist() == [4, 5, 10]


def extraction(**changes):
    arguments = {
        "new_draft_tokens": [[[20, 21, 22], [30, 31, 32], [40, 41, 42]]],
        "draft_tokens_buffer": [[-5] * 7] * 2,
        "tokens_gather_idx": [0, 2, 1],
        "top_k_list": [2, 0, 1],
        "draft_tokens_indices_cumsum": [0, 3, 6],
        "cur_draft_idx": 1,
    } | changes
    return {k: torch.tensor(v) if isinstance(v, list) else v for k, v in arguments.items()}


def test_extraction(device):
    arguments = extraction(batch_size=1, max_draft_len=2, max_total_draft_tokens=6, max_top_k=3)
    assert s.extract_draft_tokens(*arguments.values()).tolist() == [0]
    assert arguments["draft_tokens_buffer"].tolist() == [[-5, -5, -5, 20, 21, 30, -5], [-5] * 7]


@pytest.mark.parametrize(
    "changes",
    [
        {"tokens_gather_idx": [0, 2, 3]},
        {"tokens_gather_idx": [-1, 2, 1]},
        {"top_k_list": [4, -1, 0]},
        {"top_k_list": [2, 1, 1]},
        {"draft_tokens_indices_cumsum": [0, 5, 8]},
        {"draft_tokens_indices_cumsum": [0, -1, 6]},
    ],
)
def test_extraction_checks_its_indices(device, changes):
    arguments = extraction(**changes)
    assert s.extract_draft_tokens(**arguments).tolist() == [s.Status.BAD_LAYOUT]
    assert (arguments["draft_tokens_buffer"] == -5).all()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: s.extract_draft_tokens(**extraction(cur_draft_idx=2)), "cur_draft_idx 2"),
        (lambda: s.extract_draft_tokens(**extraction(max_top_k=4)), "max_top_k"),
        (lambda: s.extract_draft_tokens(**extraction(top_k_list=[1])), "top_k_list"),
        (
            lambda: s.extract_draft_tokens(**extraction(draft_tokens_buffer=[1])),
            "draft_tokens_buffer",
        ),
        (lambda: s.tree_mask(torch.zeros(3)), "parents must be int32"),
        (lambda: s.tree_mask(torch.zeros(1025).int()), "parents.*1024"),
        (lambda: s.tree_positions(torch.zeros(2, 3).int(), torch.zeros(3).int()), "start"),
        (lambda: s.compaction(None), "nodes must be a tensor"),
        (lambda: s.parents_from_paths(torch.zeros(3).int(), 3), "paths"),
        (lambda: s.parents_from_links(torch.zeros(3).int(), torch.zeros(2).int()), "next_sibling"),
    ],
)
def test_bad_arguments(device, call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()
