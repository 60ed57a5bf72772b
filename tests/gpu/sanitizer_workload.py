"""Runs every kernel, kind of tile and kind of schedule once, for compute-sanitizer to watch.

The arguments are the most blocks that may share a row, or 0 for no limit, and one of `PARTS`.
"""

import itertools
import sys
from functools import partial, wraps
from types import SimpleNamespace

import torch

import helpers
from bench import shards
from call_kinds import KINDS, greedy_batch, mixed_batch, verify
from compat.test_tensorrt_llm import example
from edits import random_edits
from helpers import INF, NAN, each_tensor
from ops.test_drawn import pruned_step
from ops.test_head import SCHEDULES as HEAD_SCHEDULES
from ops.test_propose import proposals
from ops.test_propose_lists import list_proposals
from ops.test_tree_utils import extraction
from peer_inputs import adapter_inputs, call_every_adapter
from plugins.test_vllm_layout import RULES, Layout, admitted, caught_up
from specdec_jit import (
    DraftHead,
    DraftTuner,
    DraftVocabulary,
    Logprobs,
    Sampling,
    SparseLogits,
    TokenHistory,
    compaction,
    distributed,
    draw_children,
    extract_draft_tokens,
    propose,
    softmax,
    tree_mask,
    tree_positions,
    verify_chain,
)
from specdec_jit._plugins.sglang import edits as sglang_edits
from specdec_jit._plugins.sglang import step as sglang_step
from specdec_jit._plugins.sglang.drafts import Drafter
from specdec_jit._plugins.sglang.port import Admitted, Call, DraftRequest, PenaltyTables
from specdec_jit.compat.tensorrt_llm import eagle_sample_and_accept_draft_tokens

SCHEDULES = [(0, 0, 0), (1, 8, 3), (4, 2, 1), (16, 2, 2), (4, 2, 3, 1)]
LOGPROBS = [False, True, Logprobs(64, "sampled", entropy=True), True, Logprobs(5, "raw")]
ROWS = [
    (1027, torch.float16),
    (1031, torch.float32),
    (5003, torch.bfloat16),
    (9000, torch.float16),
    (10400, torch.float32),
    (135000, torch.bfloat16),
]
HEADS = [
    (5, 3, 1),
    (1100, 640, 17),
    (700, 129, 40),
    (900, 264, 70),
    (2000, 384, 130),
    (600, 256, 100),
]


def on_the_gpu(part):
    @wraps(part)
    def with_its_tensors_there(*arguments):
        with torch.device("cuda"):
            part(*arguments)

    return with_its_tensors_there


def schedule(blocks=0, warps=0, teams=0, polls=0):
    most = int(sys.argv[1])
    return helpers.schedule(min(blocks or most, most) if most else blocks, warps, teams, polls)


def verifications(size, dtype):
    for turn, kind in enumerate(KINDS):
        arguments = mixed_batch(5, size, dtype, kind) | {"logprobs": LOGPROBS[turn % len(LOGPROBS)]}
        arguments["target_logits"][3, 1, 3] = arguments["target_logits"][1, 0, 9] = NAN
        arguments["target_logits"][1::3, 0, -1] = INF
        arguments.get("tokens", arguments.get("draft_tokens"))[2, 1] = size
        arguments = each_tensor(arguments, torch.Tensor.cuda)
        if kind[1] == "mixed":
            arguments["draft_vocabulary"] = DraftVocabulary(torch.arange(size).cuda())
        if turn % 3 == 1:
            arguments["slots"] = torch.tensor([3, 1, 9, 0, 2]).cuda()
        for shape in SCHEDULES if size < 10000 else [SCHEDULES[turn % len(SCHEDULES)]]:
            with schedule(*shape):
                verify(arguments)
    greedy = each_tensor(greedy_batch(2, size, dtype), torch.Tensor.cuda)
    for shape in SCHEDULES:
        with schedule(*shape):
            verify_chain(**greedy)
            for rows in (arguments["target_logits"][:, 0], arguments["target_logits"][0].float()):
                softmax(rows[:5], arguments["temperature"], True)
            draw_children(
                arguments["target_logits"],
                torch.arange(7).cuda(),
                3,
                drafting="mixed",
                temperature=1.0,
            )


@on_the_gpu
def general_kernels():
    with helpers.only_general_kernels():
        for turn, kind in enumerate(KINDS):
            with schedule(*SCHEDULES[turn % len(SCHEDULES)]):
                logprobs = LOGPROBS[turn % len(LOGPROBS)]
                verify(mixed_batch(3, *ROWS[turn % 3], kind) | {"logprobs": logprobs})


@on_the_gpu
def drafts_and_layouts(turn, size, dtype):
    for shape, call in zip(SCHEDULES * 2, proposals(4, size, dtype), strict=False):
        with schedule(*shape):
            call()
    for keep, is_tree in itertools.product((0, 9), (False, True)):
        with schedule(*SCHEDULES[(turn + keep + is_tree) % len(SCHEDULES)]):
            pruned_step(4, size, dtype, keep, is_tree)()
    for rule in RULES:
        layout = Layout(6, size, dtype, rule)
        layout.batch["idx_mapping"][4], layout.batch["logits_indices"][0] = 99, -5
        with schedule(*SCHEDULES[turn % len(SCHEDULES)]):
            layout.verify(filters=turn % 2 == 0)
            layout.verify("edits", logprobs=Logprobs(20, "sampled"))
            layout.verify(chosen=[1, 4, 5], copied=torch.float32)
    layout.copy([0, 3], dtype)


@on_the_gpu
def corners():
    """Long lists, and tiles that are crowded with ties."""
    arguments = mixed_batch(3, 33000, torch.bfloat16, ("chain", None, "token", "ties"))
    logits = arguments["target_logits"]
    verify(arguments | random_edits(logits, biases=700) | {"logprobs": LOGPROBS[2]})
    sampling = Sampling(top_k=50, top_p=0.9, convention="vllm")
    for rows in (torch.zeros_like(logits), torch.randint_like(logits, 4)):
        verify_chain(rows, arguments["draft_tokens"], sampling=sampling, logprobs=LOGPROBS[2])
        propose(rows[:, 0], 0, sampling=sampling)


@on_the_gpu
def small_ops():
    texts, ends = torch.randint(2500, (3, 70)), torch.tensor([70, 99, 3])
    caught_up(texts, torch.tensor([0, 5, 3]).int(), ends, torch.tensor([1, 9, 0]), ends, 2500)
    bits = helpers.pack(torch.rand(3, 2500) < 0.1)
    admitted(torch.tensor([2, 7, 0]), torch.randint(3, (3, 2500)).int(), bits, ends.int())
    softmax(torch.randn(5, 7))
    softmax(torch.randn(400, 4096))  # in one staggered wave
    softmax(torch.randn(5000, 1032).half())  # in several
    parents = torch.tensor([[-1, 0, 0, 1, 77]])
    (
        tree_mask(parents),
        tree_mask(parents, packed=True),
        tree_positions(parents),
        compaction(parents),
    )
    extract_draft_tokens(**extraction())
    TokenHistory(3, 2500).extend(torch.randint(-1, 2500, (5, 70)), torch.tensor([2, 0, 2, 7, 1]))
    eagle_sample_and_accept_draft_tokens(*example())
    for size, warps in [(7, 0), (5003, 3), (135000, 0)]:
        with schedule(warps=warps):
            call_every_adapter(*adapter_inputs(3, size))


@on_the_gpu
def shards_and_sglang():
    with shards.as_first_rank(3, []):
        logits, drafts = torch.randn(7, 3, 1100), torch.randint(3300, (7, 2))
        for settings in ({"temperature": 0}, {"top_k": 5}):
            distributed.verify_chain(logits, drafts, **settings)
            cu_rows = torch.tensor([0, 3, 3, 9, 2, 4, 21, 22])
            distributed.verify_chain(logits.flatten(0, 1), drafts, cu_rows=cu_rows, **settings)
    counts, stops = (
        torch.randint(-30, 3, (3, 3300)).clamp(min=0).int(),
        torch.tensor([[5, 3300]] * 3),
    )
    numbers = torch.tensor([[0.5] * 3, [0.5] * 3, [1.2] * 3, [1e-44] * 3]).view(torch.int32)
    requests = torch.tensor([1, 6]), torch.tensor([2, 0])
    tables = PenaltyTables(counts, counts[:, 0].clone(), numbers, stops, *requests)
    faults = sglang_step.Faults(counts.device)
    for links in (None, helpers.links_of(torch.tensor([-1, 0]))[:, None].expand(2, 7, 2).unbind()):
        settings = sglang_edits.penalty_settings(tables, 7)
        logits = torch.randn(14, 3300).where(torch.rand(14, 3300) < 0.01, -torch.inf)
        result = sglang_step.verify(Call(logits, drafts, settings, {}, links), Logprobs(40))
        sglang_step.tree_outputs(result, 2, faults)
        sglang_step.block_outputs(result, drafts[:, 0] % 3, faults)


@on_the_gpu
def heads_and_lists():
    for turn, (size, width, rows) in enumerate(HEADS):
        weight, bias, states = helpers.made_up_head(size, width, rows, helpers.DTYPES[turn % 3])
        states[0], head = 0, DraftHead(weight, bias if turn % 2 else None)
        with schedule(*HEAD_SCHEDULES[turn % len(HEAD_SCHEDULES)]):
            head(states, (64, 3, 256)[turn % 3])
    with shards.as_first_rank(3, [torch.arange(3 * rows * 64 * 3).int()]):
        distributed.DraftHead(weight)(states)
    for call in list_proposals(4, 3000):
        call()
    tuner, target = DraftTuner(2, slots=5), torch.randn(7, 3, 3000)
    sampling = Sampling(
        **helpers.mixed_filters(7), seed=1, offset=0, draft_invariant=torch.arange(7) % 2
    )
    for logits in (target[:, :2], SparseLogits(*target[:, :2].topk(70)[::-1])):
        drafts, q = propose(logits, 0, sampling=sampling, tuner=tuner)
        verify_chain(target, drafts, draft_probs=q, sampling=sampling, rule="block", tuner=tuner)
    tables = torch.randint(3, (2, 3000)).int(), torch.ones(4, 2)
    pool = SimpleNamespace(slots=8, device=target.device, entropy=0, penalty_tables=lambda: tables)
    drafter, slots = Drafter(pool, 2, None, False, True), torch.arange(7)
    drafter.admit([Admitted(n, 0.7, 9, 0.9, 0, n % 3 - 1, 0) for n in range(7)])
    drafter.prepare()
    drafter.draw(DraftRequest(target[:, 0], 1, slots, slots, drafts[:, :1], slots.clone()))
    drafter.draw(DraftRequest(logits, 0, slots, slots))


# The tools are slow, so each part gets a process of its own.
PARTS = {
    **{f"rows of {size}": [partial(verifications, size, dtype)] for size, dtype in ROWS},
    "drafts": [partial(drafts_and_layouts, turn, *row) for turn, row in enumerate(ROWS)],
    "general": [general_kernels, small_ops],
    "others": [corners, shards_and_sglang, heads_and_lists],
}

if __name__ == "__main__":
    torch.manual_seed(0)
    for step in PARTS[sys.argv[2]]:
        step()
    torch.cuda.synchronize()
    print("finished")
