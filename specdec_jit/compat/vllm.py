"""vLLM's rejection sampler, from `vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils`."""

from typing import Any

import torch

from .._launch.checks import MAX_NODES, expect_int, expect_rows, flag, refuse, scalar
from .._launch.export import Export, adapter_pdl
from .._launch.gate import expect_logits, expect_main
from .._ops.verify import VERIFY, run_verification

__all__ = ["rejection_sample"]

_INPUTS, _OUTPUTS = Export("adapters", "vllm_inputs"), Export("adapters", "vllm_outputs")


def rejection_sample(
    target_logits: torch.Tensor,
    draft_logits_cache: Any,
    draft_sampled: torch.Tensor,
    cu_num_logits: torch.Tensor,
    pos: torch.Tensor,
    idx_mapping: torch.Tensor,
    expanded_idx_mapping: torch.Tensor,
    expanded_local_pos: torch.Tensor,
    temperature: torch.Tensor,
    seed: torch.Tensor,
    num_speculative_steps: int,
    synthetic_conditional_rates: torch.Tensor | None = None,
    use_fp64: bool = False,
    use_block_verification: bool = False,
    contexts: torch.Tensor | None = None,
    watermarking: torch.Tensor | None = None,
    watermarking_skip_mask: torch.Tensor | None = None,
    watermark_key: int | None = None,
    fly_window_size: int = 0,
    fly_entropy_threshold: float = 0.3,
    fly_entropy_top_k: int = 3,
    skip_masked_vocab_blocks: bool = False,
    draft_temperature: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Verify ragged chains, each with its own seed and position. Nothing is mutated.

    Args:
        target_logits: [L, V], already divided by the temperature and filtered.
        draft_logits_cache: None for fixed drafts. Otherwise its `values` [rows, steps, V] are the
            draft logits before the temperature, and its `row_mapping` is None or gives each slot's
            row. An id that one of the two vocabularies lacks has probability 0 there.
        draft_sampled, pos: [L]. Each row's input token and its position. A -1 ends a chain.
        cu_num_logits: [B+1]. Request b owns rows `cu_num_logits[b]` up to `cu_num_logits[b+1]`.
        idx_mapping: [B]. Each request's slot.
        expanded_idx_mapping, expanded_local_pos: not read, as they follow from the two above.
        temperature, seed: one for each slot. A temperature of 0 is greedy.
        num_speculative_steps: K, the most drafts that a request has.
        use_block_verification: judge sampled drafts by the block rule.
        skip_masked_vocab_blocks: no effect, as it is only a hint.
        draft_temperature: for each slot, that of its drafts; by default `temperature`.

    Returns:
        The int64 [B, K+1] tokens, padded with -1, and the int32 [B] count of them.

    Raises:
        ValueError: for synthetic rates, `use_fp64`, watermarking and FLy, among others.
    """
    refuse(
        synthetic_conditional_rates=synthetic_conditional_rates is not None,
        use_fp64=use_fp64,
        watermark_key=watermark_key is not None,
        contexts=contexts is not None,
        watermarking=watermarking is not None,
        watermarking_skip_mask=watermarking_skip_mask is not None,
        fly_window_size=scalar("fly_window_size", fly_window_size) > 0,
    )
    target_logits = expect_main("target_logits", target_logits)
    cu_num_logits = expect_main("cu_num_logits", cu_num_logits)
    if target_logits.dim() != 2:
        raise ValueError(f"target_logits must have shape [L, V], got {list(target_logits.shape)}")
    if cu_num_logits.dim() != 1 or len(cu_num_logits) == 0:
        raise ValueError(f"cu_num_logits must have shape [B + 1], got {list(cu_num_logits.shape)}")
    expect_rows("cu_num_logits", cu_num_logits.shape[0] - 1)
    drafts = expect_int("num_speculative_steps", num_speculative_steps)
    if not 0 <= drafts < MAX_NODES:
        raise ValueError(f"num_speculative_steps must be from 0 to {MAX_NODES - 1}, got {drafts}")
    draft_logits = mapping = None
    if draft_logits_cache is not None:
        draft_logits = _first_steps(draft_logits_cache.values, drafts)
        mapping = draft_logits_cache.row_mapping

    def new(dtype: torch.dtype, *columns: int) -> torch.Tensor:
        return target_logits.new_empty(cu_num_logits.shape[0] - 1, *columns, dtype=dtype)

    tokens, seeds, offsets, rows = new(torch.int64, drafts), *(new(torch.int64) for _ in range(3))
    heat, draft_heat = new(torch.float32), new(torch.float32)
    fields = {
        "target_logits": target_logits,
        "draft_sampled": draft_sampled,
        "cu_num_logits": cu_num_logits,
        "pos": pos,
        "idx_mapping": idx_mapping,
        "temperature": temperature,
        "draft_temperature": temperature if draft_temperature is None else draft_temperature,
        "seed": seed,
        "row_mapping": mapping,
        "drafts": drafts,
        "cache_rows": 2**62 if draft_logits is None else draft_logits.shape[0],
        "out_tokens": tokens,
        "out_seeds": seeds,
        "out_offsets": offsets,
        "out_draft_rows": rows,
        "out_temperatures": heat,
        "out_draft_temperatures": draft_heat,
    }
    _INPUTS.launch(fields, adapter_pdl(), writes_ours=True)
    settings = {"temperature": heat, "seed": seeds, "offset": offsets}
    result = run_verification(
        VERIFY,
        target_logits,
        settings | {"draft_tokens": tokens, "slots_index_only_q": True},
        draft_logits=draft_logits,
        draft_temperature=None if draft_logits is None else draft_heat,
        slots=None if draft_logits is None else rows,
        cu_rows=cu_num_logits,
        rule="block" if flag("use_block_verification", use_block_verification) else "token",
        enable_pdl=True,  # only our own next kernel is released early
    )
    sampled, counts = new(torch.int64, drafts + 1), new(torch.int32)
    fields = {"tokens": result.tokens, "num_accepted": result.num_accepted}
    _OUTPUTS.launch(
        fields | {"sampled": sampled, "num_sampled": counts}, adapter_pdl(), writes_ours=True
    )
    return sampled, counts


def _first_steps(draft: torch.Tensor, steps: int) -> torch.Tensor:
    name = "draft_logits_cache.values"
    draft = expect_main(name, expect_logits(name, draft))
    if draft.dim() != 3 or draft.shape[1] < steps:
        shape = list(draft.shape)
        raise ValueError(f"{name} must have shape [rows, at least {steps}, V], got {shape}")
    return draft[:, :steps]
