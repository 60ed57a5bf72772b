"""Tensor-parallel ranks, starting together on one cold cache."""

import re

from helpers import run_python

COMPILED = {
    "cpu": ["verify"],
    "cuda": [
        "verify",
        "verify_general_any_row",
        "verify_logprobs_any_row",
        "verify_sampled_drafts_chains_filters_block_rule_float32",
    ],
}

RANKS = """
import sys, torch, torch.distributed as dist, specdec_jit
from helpers import chains, mixed_filters

def run(rank, folder, device):
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=4)
    torch.manual_seed(0)
    arguments = chains(16, 4, 5000) | mixed_filters(16)
    arguments = {name: value.to(device) for name, value in arguments.items()}
    torch.manual_seed(rank)
    dist.barrier()
    tokens = specdec_jit.verify_chain(**arguments, rule="block").tokens.cpu()
    everyone = [torch.empty_like(tokens) for _ in range(4)]
    dist.all_gather(everyone, tokens)
    assert all(torch.equal(theirs, tokens) for theirs in everyone)
    assert tokens[:, 0].unique().numel() > 8

torch.multiprocessing.start_processes(run, tuple(sys.argv[1:]), 4, start_method="fork")
"""


def test_ranks_compile_once_and_agree_without_a_broadcast(device, tmp_path):
    settings = {"SPECDEC_JIT_CACHE_DIR": tmp_path / "cache", "GLOO_SOCKET_IFNAME": "lo"}
    done = run_python("-c", RANKS, tmp_path, device.type, **settings)
    compiled = re.findall(r"specdec_jit: compiling (\w+)", done.stderr)
    assert sorted(compiled) == COMPILED[device.type], done.stderr
