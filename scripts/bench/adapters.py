"""Each function of `specdec_jit.compat` beside the call that it replaces, on the same input."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from itertools import product
from types import SimpleNamespace
from typing import Any

import torch

from . import chains, trees
from . import harness as h
from .chain_pipelines import Chains, Mode, Pipelines, Shape

Arguments = dict[str, Any]

N, V = Shape.drafts + 1, Shape.vocabulary
_SEEDED: Arguments = {"seed": 1, "offset": 0}
_SGLANG, _TOKENSPEED = "sglang.kernels.ops.speculative", "tokenspeed_kernel.thirdparty.cuda"
_HOMES = {
    "flashinfer": "flashinfer.sampling",
    "sglang.verify_tree_greedy": f"{_SGLANG}.tree",
    "sglang": f"{_SGLANG}.sampling",
    "tokenspeed.softmax": f"{_TOKENSPEED}.flashinfer_softmax",
    "tokenspeed": f"{_TOKENSPEED}.sampling_chain",
    "vllm": "vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils",
}


def peer_module(function: str) -> str:
    """Where the original of an adapter such as "vllm.rejection_sample" lives."""
    return _HOMES.get(function) or _HOMES[function.split(".")[0]]


def _probs(logits: torch.Tensor) -> torch.Tensor:
    return (logits.float() / h.TEMPERATURE).softmax(-1)


def _node_outputs(batch: int, nodes: int, width: int) -> Arguments:
    rows, counts = h.ints(batch, width), h.ints(batch)
    return {"predicts": h.ints(batch * nodes), "accept_index": rows, "accept_token_num": counts}


def _coins(made: Chains | trees.Trees) -> Arguments:
    return {"uniform_samples": made.coins, "uniform_samples_for_final_sampling": made.last_coin}


def _rows(batch: int, dtype: torch.dtype = torch.float32, **more: Any) -> Arguments:
    return {"logits": h.model_like_logits(batch, V).to(dtype), **more}


def _filtered(batch: int, **more: Any) -> Arguments:
    filters: Arguments = {"top_k": h.full(batch, 50, torch.int32), "top_p": h.full(batch, 0.9)}
    return _rows(batch, **_SEEDED, **filters, **more)


def _flashinfer_chain(batch: int) -> Arguments:
    c = chains.make(Shape(batch), Mode(sampled=True))
    probs = {"draft_probs": _probs(c.draft), "target_probs": _probs(c.target)}
    return probs | {"draft_token_ids": c.tokens, "seed": c.seed, "offset": c.seed}


def _sglang(batch: int, greedy: bool) -> Arguments:
    t = trees.make(batch, sampled=False)
    names = "retrive_index", "retrive_next_token", "retrive_next_sibling"
    call = dict(zip(names, trees.Pipelines(batch, 0.0, None).links, strict=True))
    call |= _node_outputs(batch, trees.N, trees.LONGEST_PATH) | {"candidates": t.tokens}
    if greedy:
        return call | {"target_predict": t.target.argmax(-1)}
    p = _probs(t.target)
    return call | _coins(t) | {"target_probs": p, "draft_probs": torch.zeros_like(p)}


def _tokenspeed(batch: int, mode: Mode) -> Arguments:
    c = chains.make(Shape(batch), mode)
    call = _node_outputs(batch, N, N) | {"candidates": c.with_root32}
    if mode.temperature == 0:
        sizes = {"batch_size": batch, "num_draft_tokens": N}
        return call | sizes | {"target_predict": c.target.argmax(-1)}
    q = torch.nn.functional.pad(_probs(c.draft), (0, 0, 0, 1)) if mode.sampled else None
    call |= {"use_draft_prob": mode.sampled, "reject_draft_prob_threshold": 2.0}
    return call | _coins(c) | {"target_probs": _probs(c.target), "draft_probs": q}


def _vllm(batch: int, mode: Mode) -> Arguments:
    c, layout = chains.make(Shape(batch), mode), Pipelines(Shape(batch), mode)
    cache = SimpleNamespace(values=c.draft, row_mapping=None)
    return {
        "target_logits": c.rows.float() / mode.temperature if mode.temperature else c.rows,
        "draft_logits_cache": cache if mode.sampled else None,
        "draft_sampled": c.with_root32.view(-1),
        "cu_num_logits": layout.starts,
        "pos": layout.index,
        "idx_mapping": layout.requests,
        "expanded_idx_mapping": layout.request,
        "expanded_local_pos": layout.local,
        "temperature": layout.t,
        "seed": c.seed,
        "num_speculative_steps": Shape.drafts,
        "use_block_verification": mode.rule == "block",
    }


@dataclass(frozen=True)
class Swap:
    function: str
    arguments: Callable[[int], Arguments]
    rows: int
    """About how many float32 rows a request has, which sets how many batches take turns."""
    variant: str = ""


_FILTER = "flashinfer.top_k_top_p_sampling_from_logits"
_CHAIN = "tokenspeed.chain_speculative_sampling_target_only"
SWAPS = [
    Swap("flashinfer.softmax", partial(_rows, temperature=h.TEMPERATURE), 1),
    Swap("flashinfer.chain_speculative_sampling", _flashinfer_chain, 2 * N),
    Swap("flashinfer.sampling_from_logits", partial(_rows, **_SEEDED), 1),
    Swap(_FILTER, _filtered, 1),
    Swap(_FILTER, partial(_filtered, filter_apply_order="joint"), 1, "joint"),
    Swap("sglang.verify_tree_greedy", partial(_sglang, greedy=True), trees.N),
    Swap("sglang.tree_speculative_sampling_target_only", partial(_sglang, greedy=False), 8),
    Swap("tokenspeed.softmax", partial(_rows, dtype=torch.bfloat16, temperature=h.TEMPERATURE), 1),
    Swap("tokenspeed.verify_chain_greedy", partial(_tokenspeed, mode=chains.MODES["greedy"]), N),
    *(Swap(_CHAIN, partial(_tokenspeed, mode=chains.MODES[m]), 2, m) for m in ("temp", "q temp")),
    *(
        Swap("vllm.rejection_sample", partial(_vllm, mode=chains.MODES[m]), 2, m)
        for m in ("greedy", "temp", "q temp", "q block")
    ),
]


def _case(swap: Swap, batch: int) -> h.Case:
    library, name = swap.function.split(".")

    def run(module: str, call: Arguments) -> torch.Tensor:
        """Returns the probabilities, the tokens or the counts, whichever is the last output."""
        result = getattr(import_module(module), name)(**call)
        return result[-1] if isinstance(result, tuple) else call.get("accept_token_num", result)

    def mean_output(_: str, results: list[torch.Tensor]) -> tuple[str, float]:
        return "mean", torch.cat(results).float().mean().item()

    runners: dict[str, h.Runner] = {
        "ours": partial(run, f"specdec_jit.compat.{library}"),
        library: partial(run, peer_module(swap.function)),
    }
    inputs = h.rotation(partial(swap.arguments, batch), swap.rows * batch * V * 4)
    return h.Case(inputs, runners, None, mean_output)


def cases() -> h.Cases:
    for swap, batch in product(SWAPS, (1, 8, 64, 256)):
        if batch <= 64 or not swap.function.startswith("sglang"):
            name = " ".join(filter(None, ["swap", swap.function, swap.variant, f"B={batch}"]))
            yield name, partial(_case, swap, batch)
