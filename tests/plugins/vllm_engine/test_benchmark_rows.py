"""The benchmark's rows that need a whole vLLM give it the same job as us."""

from unittest import mock

import pytest
import torch
from platform_setup import DEVICE
from vllm.v1.sample.ops import topk_topp_triton

from bench import chains, harness, whole_requests
from bench.chain_pipelines import Shape


@pytest.mark.parametrize("kind", [whole_requests.penalised, whole_requests.described])
def test_greedy_runners_accept_the_same_drafts(kind, monkeypatch):
    monkeypatch.setattr(harness, "DEVICE", DEVICE)
    monkeypatch.setattr(harness, "ROTATED_BYTES", 1)
    case = kind(Shape(16, 3, 2000), chains.MODES["greedy"])
    counts = {name: run(case.inputs[0]) for name, run in case.runners.items()}
    assert torch.equal(counts["ours"] + 1, counts["vllm"])
    assert torch.equal(counts["ours"], counts["ours bare"]) == (kind is whole_requests.described)


def test_the_rows_with_filters_call_vllms_kernel_as_it_is_declared(monkeypatch):
    """The benchmark goes on without a peer that fails, and this kernel needs a GPU."""
    monkeypatch.setattr(harness, "DEVICE", DEVICE)
    monkeypatch.setattr(harness, "ROTATED_BYTES", 1)
    case = chains.case(Shape(2, 3, 2000), chains.MODES["top-k+p"])
    with mock.patch.object(topk_topp_triton, "apply_top_k_top_p_triton", autospec=True) as kernel:
        case.runners["vllm"](case.inputs[0])
    kernel.assert_called_once()
