"""What penalties and lists of log-probabilities add to a call, beside vLLM's pipeline for them."""

from functools import partial
from itertools import product
from typing import Any

import torch

import specdec_jit

from . import chains
from . import harness as h
from .chain_pipelines import Chains, Mode, Pipelines, Shape

PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": 0.5}
HISTORY, TOP = 4000, 20


def penalised(shape: Shape, mode: Mode) -> h.Case:
    """Half of each history is the prompt. Its tokens are uniform, so nearly all are distinct."""
    pipelines, batch, size = Pipelines(shape, mode), shape.batch, shape.vocabulary
    inputs = chains.inputs_for(shape, mode, chains.DRAFTERS["good"])
    texts = torch.randint(size, (batch, HISTORY), device=h.DEVICE, dtype=torch.int32)
    history = specdec_jit.TokenHistory(batch, size, h.DEVICE)
    for slot, text in enumerate(texts):
        history.start(slot, *text.chunk(2))
    penalties: dict[str, Any] = {name: h.full(batch, value) for name, value in PENALTIES.items()}
    counts: list[torch.Tensor] = []

    def edit(logits: torch.Tensor, c: Chains) -> None:
        peer = h.vllm("worker.gpu.sample.penalties")
        if not counts:  # in the warm-up, which is not timed
            counts.extend([h.ints(batch, -(-size // 32)), h.ints(batch, size)])
            lengths = (h.full(batch, n, torch.int32) for n in (HISTORY // 2, HISTORY))
            peer.bincount(pipelines.requests, texts, *lengths, *counts, HISTORY)
        rows = pipelines.request, c.with_root32.view(-1), pipelines.local
        peer.apply_penalties(logits, *rows, *penalties.values(), *counts)

    def ours(c: Chains) -> torch.Tensor:
        sampling = specdec_jit.Sampling(**pipelines.settings(c), **penalties, history=history)
        result = specdec_jit.verify_chain(
            c.target, c.tokens, c.draft, sampling=sampling, enable_pdl=True
        )
        return result.num_accepted

    vllm = partial(pipelines.vllm, edit=edit)
    runners: dict[str, h.Runner] = {"ours": ours, "ours bare": pipelines.ours, "vllm": vllm}
    return h.Case(inputs, runners, None, h.tokens_per_step, inputs[0].logits)


def described(shape: Shape, mode: Mode) -> h.Case:
    """vLLM scores every row, whichever token it is given there. So it is given the drafts."""
    pipelines = Pipelines(shape, mode)
    inputs = chains.inputs_for(shape, mode, chains.DRAFTERS["good"])

    def vllm(c: Chains) -> torch.Tensor:
        counts = pipelines.vllm(c)
        h.vllm("worker.gpu.sample.logprob").compute_topk_scores(c.rows, TOP, c.with_root.view(-1))
        return counts

    ours = partial(pipelines.ours, logprobs=specdec_jit.Logprobs(TOP, "raw"))
    runners: dict[str, h.Runner] = {"ours": ours, "ours bare": pipelines.ours, "vllm": vllm}
    return h.Case(inputs, runners, None, h.tokens_per_step, inputs[0].logits)


def cases() -> h.Cases:
    kinds = {"penalties": penalised, f"top-{TOP} logprobs": described}
    for kind, name, batch in product(kinds, ("greedy", "top-k+p", "q top-k+p"), (1, 32, 128)):
        case = partial(kinds[kind], Shape(batch, 3, 151936), chains.MODES[name])
        yield f"{kind} {name} B={batch}", case
