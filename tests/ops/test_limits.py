"""Input past a limit of docs/api.md is refused by name. The inputs are views of one element."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import specdec_jit as s
from specdec_jit.compat import flashinfer, sglang, tensorrt_llm, vllm

VOCABULARY, NODES, ROWS, STOPS = 2**22, 1024, 2**26, 1024


def reals(*shape):
    return torch.zeros(()).expand(shape)


def ids(*shape):
    return torch.zeros((), dtype=torch.int32).expand(shape)


def unmergeable(count):
    return torch.zeros([2] * count + [1]).permute(*reversed(range(count)), count)


# A limit, a call of that size, and words of the error.
LIMITS = [
    (VOCABULARY, lambda n: s.softmax(reals(n)), "logits.*4194304"),
    (VOCABULARY, lambda n: s.sample(reals(1, n), temperature=0), "logits.*4194304"),
    (
        VOCABULARY,
        lambda n: s.verify_chain(reals(1, 1, 8), ids(1, 0), reals(1, 0, n)),
        "draft_logits.*4194304",
    ),
    (NODES, lambda n: s.verify_chain(reals(1, n, 8), ids(1, n - 1)), "draft_tokens.*1023"),
    (NODES, lambda n: s.verify_tree(reals(1, n, 8), ids(1, n), ids(n)), "tokens.*1024"),
    (NODES, lambda n: s.tree_mask(ids(n)), "parents.*1024"),
    (NODES, lambda n: s.tree_positions(ids(n)), "parents.*1024"),
    (NODES, lambda n: s.compaction(ids(1, n)), "1024"),
    (
        NODES,
        lambda n: s.draw_children(reals(1, n, 8), ids(n), 1, drafting=None),
        "draft_logits.*1024",
    ),
    (NODES, lambda n: s.draw_children(reals(1, 1, 8), ids(1), n - 1, drafting=None), "count.*1023"),
    (
        STOPS,
        lambda n: s.verify_chain(reals(1, 1, 8), ids(1, 0), stop_tokens=ids(n)),
        "stop_tokens.*1024",
    ),
    (6, lambda n: s.softmax(unmergeable(n)), "logits has more than 6 leading"),
]


@pytest.mark.parametrize(("limit", "call", "words"), LIMITS)
def test_a_limit_is_reached_and_not_passed(device, limit, call, words):
    call(limit)
    with pytest.raises(ValueError, match=words):
        call(limit + 1)


class NothingIsAllocated(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function.is_view, function
        return function(*args, **kwargs or {})


HUGE = 2**40
EAGLE = tensorrt_llm.eagle_sample_and_accept_draft_tokens

# A function, its arguments, and the one that is past a limit.
TOO_LARGE = [
    (s.softmax, lambda: [reals(1024, VOCABULARY + 1)], "logits"),
    (s.softmax, lambda: [reals(HUGE, 2)], "logits"),
    (s.sample, lambda: [reals(HUGE, 2)], "logits"),
    (s.verify_chain, lambda: [reals(1, HUGE, 2), ids(1, HUGE - 1)], "draft_tokens"),
    (s.verify_chain, lambda: [reals(HUGE, 1, 2), ids(HUGE, 0)], "draft_tokens"),
    (s.verify_tree, lambda: [reals(1, HUGE, 2), ids(1, HUGE), ids(HUGE)], "tokens"),
    (s.draw_children, lambda: [reals(1, HUGE, 2), ids(HUGE), 1], "draft_logits"),
    (s.draw_children, lambda: [reals(HUGE, 1, 2), ids(1), 1], "draft_logits"),
    (s.tree_mask, lambda: [ids(HUGE)], "parents"),
    (s.tree_mask, lambda: [ids(HUGE, 2)], "parents"),
    (s.tree_positions, lambda: [ids(2), ids(HUGE)], "parents"),
    (s.compaction, lambda: [ids(HUGE, 2)], "nodes"),
    (s.extract_draft_tokens, lambda: [ids(HUGE, 1, 1), *[ids(2)] * 4, 0], "new_draft_tokens"),
    (s.DraftVocabulary, lambda: [ids(HUGE)], "draft_to_target"),
    (flashinfer.sampling_from_logits, lambda: [reals(1, 2), ids(HUGE)], "indices"),
    (
        flashinfer.chain_speculative_sampling,
        lambda: [reals(1, 1, 2), ids(1, 1), reals(1, 2, HUGE)],
        "target_probs",
    ),
    (EAGLE, lambda: [reals(1, 2), ids(1, HUGE), ids(1), None, None, ids(1, 1, 1)], "draft_tokens"),
    (vllm.rejection_sample, lambda: [reals(1, 2), None, *[ids(HUGE)] * 8, 1], "cu_num_logits"),
]


@pytest.mark.parametrize(("function", "arguments", "name"), TOO_LARGE)
def test_limits_come_before_any_allocation(device, function, arguments, name):
    arguments = arguments()
    with NothingIsAllocated(), pytest.raises(ValueError, match=f"^{name} "):
        function(*arguments)


def test_more_nodes_than_int32_can_number(device):
    nodes = ids(2**21, 1024)
    with pytest.raises(ValueError, match="candidates has more nodes than int32"):
        sglang.verify_tree_greedy(ids(2**31), nodes, ids(2**21), *[nodes] * 5)


@pytest.mark.parametrize(
    "call",
    [
        lambda n: s.softmax(reals(n, 1)),
        lambda n: s.sample(reals(n, 1)),
        lambda n: s.verify_chain(reals(n, 1, 1), ids(n, 0)),
        lambda n: s.verify_tree(reals(n, 1, 1), ids(n, 1), ids(1)),
        lambda n: s.draw_children(reals(n // 2 + 1, 2, 1), ids(2), 1, drafting=None),
        lambda n: s.tree_positions(ids(n // 2 + 1, 2)),
        lambda n: flashinfer.chain_speculative_sampling(reals(n, 0, 1), ids(n, 0), reals(n, 1, 1)),
    ],
)
def test_too_many_rows(device, call):
    call(3)
    with pytest.raises(ValueError, match=f"more than {ROWS} rows"):
        call(ROWS + 1)
