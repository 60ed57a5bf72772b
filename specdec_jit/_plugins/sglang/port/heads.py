"""Where a drafter applies its LM head."""

import functools
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor

from ...._ops.drafter_heads import Heads, Projection
from ...._types.logits import SparseLogits
from ...core import guard
from . import names

# With any of these, ranks also exchange their rows, which is left to SGLang.
_OTHER_LAYOUTS = "do_tensor_parallel_all_gather_dp_attn", "use_attn_tp_group", "_lm_head_vp_group"


class DraftProcessors:
    """The drafter's own `LogitsProcessor`s, or DFlash's sampler. The target's are never touched."""

    def __init__(self, scheduler: Any) -> None:
        algorithm, processor = scheduler.spec_algorithm, resolve_name(names.PROCESSOR)
        own: set[Any] = set()
        if algorithm.is_eagle() or algorithm.is_standalone():
            runners = scheduler.draft_worker.draft_worker.draft_runners
            own = {module for runner in runners for module in runner.model.modules()}
            own -= {*scheduler.tp_worker.model_runner.model.modules()}
        self._calls = {
            module: guard.Parameters(
                *(names.SGLANG.log, module._get_logits),
                needed="hidden_states lm_head logits_metadata embedding_bias use_logits_buffer",
            )
            for module in own
            if isinstance(module, processor) and not any(vars(module)[x] for x in _OTHER_LAYOUTS)
        }
        self._dflash = resolve_name(names.DFLASH_SAMPLER) if algorithm.is_dflash() else None
        if self._dflash is not None:
            guard.expect_first(
                self._dflash.__call__, "self hidden_states input_ids req_pool_indices"
            )
            guard.expect_names(self._dflash, "weight block_size num_org org_vocab_start tp_group")
        self._parallel = resolve_name("sglang.srt.runtime_context:get_parallel")
        # If set, it makes DFlash's drafts from their rows and their requests' slots.
        self.draw_block: Callable[[Tensor | SparseLogits, Tensor], Tensor] | None = None

    def install(self, heads: Heads) -> None:
        for module, call in self._calls.items():
            module._get_logits = torch.compiler.disable(self._stand_in(module, call, heads))
        if self._dflash is not None:
            self._dflash.__call__ = functools.partialmethod(
                _draft_block, self._dflash.__call__, self, heads
            )

    def _stand_in(self, processor: Any, call: guard.Parameters, heads: Heads) -> Any:
        stock = processor._get_logits

        def get_logits(*args: Any, **keywords: Any) -> Tensor:
            given = call.read(args, keywords)
            if given is None or not is_plain(given["lm_head"]):
                return stock(*args, **keywords)
            weight, buffer = (
                given["lm_head"].weight,
                given["logits_metadata"].next_token_logits_buffer,
            )
            group = self._parallel().tp_group if processor.do_tensor_parallel_all_gather else None
            size = min(processor.vocab_size, len(weight) * (group.world_size if group else 1))
            use = Projection(
                *(given["hidden_states"], weight, size),
                stock=lambda states: stock(**given | {"hidden_states": states}),
                bias=given["embedding_bias"],
                scale=processor.logit_scale or 1.0,
                softcap=processor.final_logit_softcapping or None,
                out=buffer if given["use_logits_buffer"] else None,
            )
            return processor._mask_invalid_vocab_columns(heads.rows(_across(group, use)))

        return get_logits


def _draft_block(
    sampler: Any,
    stock: Callable[..., None],
    processors: DraftProcessors,
    heads: Heads,
    hidden_states: Tensor,
    *rest: Any,
    **more: Any,
) -> None:
    """A block's first row holds the last token, and each of the others gets a draft."""
    group, weight = sampler.tp_group, sampler.weight
    states = hidden_states.unflatten(0, (-1, sampler.block_size))[:, 1:].flatten(0, 1)

    def whole_rows(own: Tensor) -> Tensor:
        rows = own.to(weight.dtype) @ weight.T
        return rows if group is None else group.all_gather(rows, 1)

    # Only the last ranks' slices have padding, which `real` leaves out.
    size = len(weight) * (group.world_size if group else 1)
    use = Projection(states, weight, size, whole_rows, real=sampler.num_org)
    use, shape = _across(group, use), (-1, sampler.block_size - 1)
    if processors.draw_block is None:
        tokens = heads.best_tokens(use)
    else:
        lists, slots = heads.lists(use), rest[1] if len(rest) > 1 else more["req_pool_indices"]
        rows = lists and SparseLogits(*(own.unflatten(0, shape) for own in lists))
        tokens = processors.draw_block(
            rows or whole_rows(states).unflatten(0, shape), slots
        ).flatten()
    if tokens is None:
        return stock(sampler, hidden_states, *rest, **more)
    sampler.out[: len(tokens)].copy_(tokens)


def _across(group: Any, use: Projection) -> Projection:
    if group is None:
        return use
    return use._replace(rank=group.rank_in_group, gather=lambda own: group.all_gather(own, 0))


def is_plain(head: Any) -> bool:
    """A quantised head is already cheap, and an adapter changes the logits by request."""
    method = type(getattr(head, "quant_method", None)).__name__
    is_unquantised = method == "NoneType" or method.startswith("Unquantized")
    return is_unquantised and hasattr(head, "weight") and not hasattr(head, "set_lora")
