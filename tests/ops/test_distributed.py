"""Sharded logits in real processes. support/ranks.py has the checks."""

import pytest

from helpers import ROOT, run_python


def run_ranks(folder, backend, device, ranks):
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    run_python(ROOT / "tests/support/ranks.py", folder, backend, device, ranks, **loopback)


@pytest.mark.parametrize("ranks", [1, 2, 3, 8])
def test_every_rank_gets_the_unsharded_result(device, ranks, tmp_path):
    run_ranks(tmp_path, "gloo", device.type, ranks)


@pytest.mark.gpu
def test_a_step_on_nccl_can_be_captured(tmp_path):
    """NCCL allows one rank for each GPU."""
    run_ranks(tmp_path, "nccl", "cuda", 1)
