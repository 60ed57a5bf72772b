import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oracle
from helpers import DTYPES, NAN, TRIALS, P, capture, follows, paths_of, random_parents, repeated
from specdec_jit import Status
from specdec_jit.compat.tensorrt_llm import eagle_sample_and_accept_draft_tokens as eagle


def example():
    logits = torch.eye(10)[torch.tensor([3, 6, 0, 9, 0, 0])]
    tokens, lens = torch.tensor([[-1] * 4, [5, 6, 7, 8]]).int(), torch.tensor([0, 4]).int()
    paths = torch.tensor([[[0, 1, 3], [0, 2, 4], *[[-1] * 3] * 3]] * 2).int()
    return [logits, tokens, lens, torch.ones(2), None, paths]


EXPECTED = [[[3, -1, -1], [6, 9, -1]], [1, 2], [0, 1], [3, 9], [0, 3], [[-1] * 4] * 2, [0, 0]]


def test_all_seven_outputs(device):
    assert [output.tolist() for output in eagle(*example())] == EXPECTED


@given(nodes=st.sampled_from([1, 2, 9, 40]), dtype=st.sampled_from(DTYPES))
def test_the_contract_on_trees_with_repeated_siblings(device, nodes, dtype):
    lens = torch.randint(nodes, (4,)).int()
    tokens = torch.randint(2, (4, nodes - 1)).masked_fill(
        torch.arange(nodes - 1) >= lens[:, None], -1
    )
    paths = torch.stack([paths_of(random_parents(nodes), nodes) for _ in lens])
    logits = torch.randn(int((lens + 1).sum()), 2).to(dtype)
    outputs = [output.tolist() for output in eagle(logits, tokens, lens, None, None, paths)]

    picks, first_row = oracle.law(logits, 0).argmax(-1).tolist(), 0
    for b, (drafts, rows) in enumerate(zip(tokens.tolist(), paths.tolist(), strict=True)):
        matches = {}
        for row, path in enumerate(rows):
            if path[0] == 0:
                path = [node for node in path if node >= 0]
                count = 1
                while (
                    count < len(path)
                    and drafts[path[count] - 1] == picks[first_row + path[count - 1]]
                ):
                    count += 1
                matches[row] = [first_row + node for node in path[:count]]
        best = max(matches, key=lambda row, matches=matches: len(matches[row]))
        text = [picks[row] for row in matches[best]]
        expected = [text + [-1] * (nodes - len(text)), len(text), best, text[-1], matches[best][-1]]
        assert [output[b] for output in outputs[:5]] == expected
        first_row += int(lens[b]) + 1


def test_sampling_follows_the_target(device):
    batch = TRIALS // 20
    tokens, lens = torch.tensor([1, 2]).expand(batch, 2), torch.full((batch,), 2)
    paths = torch.tensor([[0, 1], [0, 2], [-1, -1]]).expand(batch, 3, 2)
    inputs = repeated(P, 3 * batch), tokens, lens, torch.full((batch,), 0.7), None, paths
    emitted = eagle(*inputs, greedy_sampling=False, seed=1).accepted_tokens
    assert follows(emitted[emitted >= 0], oracle.law(repeated(P), 0.7))
    assert not follows(emitted[emitted >= 0], P)


def test_faults_reach_status(device):
    inputs, status = example(), torch.zeros(2).int()
    inputs[0][0], inputs[2][1] = NAN, 9
    outputs = eagle(*inputs, status=status)
    assert status.tolist() == [Status.BAD_TARGET, Status.BAD_LAYOUT]
    assert outputs.accepted_tokens.tolist() == [[0, -1, -1]] * 2


@pytest.mark.parametrize(
    ("index", "name"), [(0, "logits"), (1, "draft_tokens"), (2, "draft_lens"), (5, "paths")]
)
def test_a_wrong_shape_is_named(device, index, name):
    inputs = example()
    inputs[index] = inputs[index][None]
    with pytest.raises(ValueError, match=name):
        eagle(*inputs)


@pytest.mark.gpu
def test_it_can_be_captured_and_so_never_waits(cuda):
    inputs = example()
    graph, outputs = capture(lambda: eagle(*inputs))
    graph.replay()
    assert [output.tolist() for output in outputs] == EXPECTED
