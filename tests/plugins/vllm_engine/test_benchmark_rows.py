"""The benchmark's rows that need a whole vLLM give it the same job as us."""

import pytest
import torch
from platform_setup import DEVICE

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
