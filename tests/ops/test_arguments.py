"""A bad argument raises an error that names it."""

import pytest
import torch

from helpers import INF, NAN, chains, trees
from specdec_jit import DraftVocabulary, VerifyResult, sample, softmax, verify_chain, verify_tree


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def result(**changes):
    return VerifyResult(
        **{"tokens": ints(2, 4), "num_accepted": ints(2), "status": ints(2)} | changes
    )


def vocabulary(size, first=0):
    return DraftVocabulary(torch.arange(size) + first)


# Each case gives the changed arguments, the error, and words of its message.
CHAIN_CASES = [
    (lambda: {"target_logits": [[0.0]]}, TypeError, "target_logits must be a tensor"),
    (lambda: {"target_logits": ints(2, 4, 10)}, TypeError, "target_logits must be float32.*int32"),
    (
        lambda: {"target_logits": torch.zeros(2, 4, 10).double()},
        TypeError,
        "target_logits.*float64",
    ),
    (lambda: {"target_logits": torch.zeros(2, 3, 10)}, ValueError, r"target_logits.*\[2, 4, 10\]"),
    (lambda: {"target_logits": torch.zeros(2, 4, 0)}, ValueError, "target_logits.*vocabulary"),
    (lambda: {"target_logits": torch.zeros(())}, ValueError, "target_logits"),
    (
        lambda: {"target_logits": torch.zeros(2, 4, 10, device="meta")},
        ValueError,
        "target_logits.*meta",
    ),
    (lambda: {"draft_tokens": None}, TypeError, "draft_tokens must be a tensor"),
    (lambda: {"draft_tokens": torch.zeros(2, 3)}, TypeError, "draft_tokens must be int32 or int64"),
    (lambda: {"draft_tokens": ints(6)}, ValueError, "draft_tokens must have shape"),
    (lambda: {"draft_tokens": ints(2, 1024)}, ValueError, "draft_tokens.*at most 1023"),
    (lambda: {"draft_logits": torch.zeros(2, 4, 10)}, ValueError, "draft_logits must have shape"),
    (lambda: {"draft_probs": torch.zeros(2, 3, 10)}, ValueError, "draft_probs and draft_logits"),
    (lambda: {"draft_logits": None, "draft_temperature": 1.0}, ValueError, "draft_temperature"),
    (lambda: {"draft_temperature": -1}, ValueError, "draft_temperature"),
    (lambda: {"temperature": -0.1}, ValueError, "temperature must be finite and at least 0"),
    (lambda: {"temperature": NAN}, ValueError, "temperature"),
    (lambda: {"temperature": INF}, ValueError, "temperature"),
    (lambda: {"temperature": True}, TypeError, "temperature"),
    (lambda: {"temperature": "1"}, TypeError, "temperature"),
    (lambda: {"temperature": [1.0, 1.0]}, TypeError, "temperature"),
    (lambda: {"temperature": ints(2)}, TypeError, "temperature must be float32 or float64"),
    (lambda: {"temperature": torch.ones(1)}, ValueError, r"temperature must have shape \[2\]"),
    (lambda: {"seed": 1.5}, TypeError, "seed"),
    (lambda: {"seed": 2**64}, ValueError, "seed"),
    (lambda: {"seed": ints(3)}, ValueError, "seed"),
    (lambda: {"offset": torch.zeros(2)}, TypeError, "offset"),
    (lambda: {"generator": torch.Generator()}, ValueError, "seed and generator"),
    (lambda: {"seed": None, "generator": 1}, TypeError, "generator"),
    (lambda: {"rule": "best"}, ValueError, "rule"),
    (lambda: {"rule": "typical"}, ValueError, "typical.*draft_logits"),
    (lambda: {"typical_alpha": -1}, ValueError, "typical_alpha"),
    (lambda: {"top_k": 2.0}, TypeError, "top_k"),
    (lambda: {"top_k": ints(3)}, ValueError, "top_k"),
    (lambda: {"top_k": 2**70}, ValueError, "top_k"),
    (lambda: {"top_p": 1.5}, ValueError, "top_p must be from 0 to 1"),
    (lambda: {"min_p": NAN}, ValueError, "min_p"),
    (lambda: {"token_bitmask": ints(2, 4, 1).long()}, TypeError, "token_bitmask must be int32"),
    (lambda: {"token_bitmask": ints(2, 1)}, ValueError, r"token_bitmask.*\[2, 4, 1\]"),
    (lambda: {"token_bitmask": ints(2, 4, 0)}, ValueError, "token_bitmask"),
    (lambda: {"stop_tokens": [1]}, TypeError, "stop_tokens must be a tensor"),
    (lambda: {"stop_tokens": ints(3, 1)}, ValueError, "stop_tokens"),
    (lambda: {"stop_tokens": ints(1025)}, ValueError, "stop_tokens.*1024"),
    (lambda: {"max_tokens": -1}, ValueError, "max_tokens"),
    (lambda: {"max_tokens": 1, "out": result()}, TypeError, "out.num_emitted"),
    (lambda: {"logprobs": True, "out": result()}, TypeError, "out.logprobs"),
    (lambda: {"slots": ints(3)}, ValueError, "slots"),
    (lambda: {"slots": ints(2), "temperature": torch.ones(5)}, ValueError, "seed.*per slot"),
    (lambda: {"draft_vocabulary": ints(10)}, TypeError, "DraftVocabulary"),
    (lambda: {"draft_vocabulary": vocabulary(9)}, ValueError, r"draft_logits.*\[2, 3, 9\]"),
    (lambda: {"draft_vocabulary": vocabulary(10, 1)}, ValueError, "draft_vocabulary maps to id 10"),
    (lambda: {"cu_rows": ints(3)}, ValueError, "target_logits.*cu_rows"),
    (lambda: {"target_logits": torch.zeros(8, 10), "cu_rows": ints(2)}, ValueError, "cu_rows"),
    (lambda: {"out": ints(2, 4)}, TypeError, "out must be a VerifyResult"),
    (lambda: {"out": result(tokens=ints(2, 3))}, ValueError, "out.tokens"),
    (lambda: {"out": result(status=ints(2).long())}, TypeError, "out.status"),
    (lambda: {"out": result(num_accepted=ints(1).expand(2))}, ValueError, "out.num_accepted"),
]

TREE_CASES = [
    (lambda: {"tokens": ints(2, 0)}, ValueError, "tokens.*N from 1 to 1024"),
    (lambda: {"tokens": ints(2, 1025)}, ValueError, "tokens.*N from 1 to 1024"),
    (lambda: {"parents": [-1, 0, 0]}, TypeError, "parents must be a tensor"),
    (lambda: {"parents": ints(4)}, ValueError, r"parents must have shape \[3\] or \[2, 3\]"),
    (lambda: {"drafting": None}, ValueError, "drafting must be one of"),
    (lambda: {"draft_logits": None}, ValueError, "drafting applies only"),
    (lambda: {"draft_logits": torch.zeros(2, 2, 10)}, ValueError, "draft_logits"),
    (lambda: {"out": result(tokens=ints(2, 3))}, TypeError, "out.nodes"),
]

SOFTMAX_CASES = [
    (lambda: {"logits": 1.0}, TypeError, "logits"),
    (lambda: {"logits": ints(2, 8)}, TypeError, "logits"),
    (lambda: {"logits": torch.zeros(1).expand(2**22 + 1)}, ValueError, "logits.*4194304"),
    (lambda: {"temperature": -1.0}, ValueError, "temperature"),
    (lambda: {"temperature": NAN}, ValueError, "temperature"),
    (lambda: {"temperature": torch.ones(3)}, ValueError, "temperature"),
    (lambda: {"temperature": torch.ones(1)}, ValueError, "temperature"),
    (lambda: {"temperature": torch.ones(2, 8)}, ValueError, "temperature"),
    (lambda: {"out_dtype": torch.float64}, TypeError, "out_dtype"),
    (lambda: {"out": torch.zeros(2, 8), "out_dtype": torch.float16}, TypeError, "out_dtype"),
    (lambda: {"out": torch.zeros(2, 9)}, ValueError, "out must have shape"),
    (lambda: {"out": torch.zeros(8, 2).T}, ValueError, "out must be contiguous"),
    (lambda: {"out": torch.zeros(8).expand(2, 8)}, ValueError, "out is an expanded view"),
    (lambda: dict.fromkeys(["logits", "out"], torch.zeros(2, 8)), ValueError, "out overlaps"),
]


@pytest.mark.parametrize(("changes", "error", "words"), CHAIN_CASES)
def test_verify_chain(device, changes, error, words):
    with pytest.raises(error, match=words):
        verify_chain(**chains(2, 3, 10) | changes())


@pytest.mark.parametrize(("changes", "error", "words"), SOFTMAX_CASES)
def test_softmax(device, changes, error, words):
    with pytest.raises(error, match=words):
        softmax(**{"logits": torch.zeros(2, 8)} | changes())


@pytest.mark.parametrize("shape", [(), (8,), (2, 2, 8)])
def test_sample_takes_a_matrix(device, shape):
    with pytest.raises(ValueError, match=r"logits must have shape \[B, V\]"):
        sample(torch.zeros(shape))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["draft_tokens", "draft_logits", "seed", "offset"])
def test_a_tensor_on_another_device(cuda, name):
    arguments = chains(2, 3, 10)
    with pytest.raises(ValueError, match=f"{name} is on cpu, but target_logits is on cuda"):
        verify_chain(**arguments | {name: arguments[name].cpu()})


@pytest.mark.gpu
def test_a_generator_on_another_device(cuda):
    with pytest.raises(ValueError, match="generator is on cpu"):
        sample(torch.zeros(1, 4), generator=torch.Generator("cpu"))


@pytest.mark.parametrize(("changes", "error", "words"), TREE_CASES)
def test_verify_tree(device, changes, error, words):
    with pytest.raises(error, match=words):
        verify_tree(**trees(2, torch.tensor([-1, 0, 0]), 10, drafting="mixed") | changes())


@pytest.mark.parametrize("ids", [[], [[1]], [0, 0], [-1], [2**22], [0.5]])
def test_draft_vocabulary(device, ids):
    with pytest.raises((TypeError, ValueError), match="draft_to_target"):
        DraftVocabulary(torch.tensor(ids))
