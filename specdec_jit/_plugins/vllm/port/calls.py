"""The functions of vLLM's that the plugin calls. Of each we ask only that our call binds."""

from collections.abc import Callable, Sequence
from pkgutil import resolve_name
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ...core import guard
from ...core.engine import UNSET, Unsupported
from . import names
from .batch import Batch, Masks, Output, Rows, SamplerOutput, Scores
from .names import GPU


def _function(name: str, keywords: str) -> Callable[..., Any]:
    return guard.by_name(resolve_name(name), keywords)


class Calls:
    def __init__(self, sampler: Any, is_adaptive: bool) -> None:
        self._sampler, self._requests, self._is_adaptive = sampler, sampler.req_states, is_adaptive
        self._counts_nans = sampler.compute_nans
        self._context = _function(names.CONTEXT, names.KNOWN[names.CONTEXT])
        fields = guard.defaults_of(resolve_name(names.CONTEXT))
        # If their context has more fields, vLLM's processors may need what we cannot give them.
        self.can_edit = fields.keys() == {*names.KNOWN[names.CONTEXT].split()}
        guard.by_name(sampler.thinking_budget_state.apply, "logits ctx")
        self._stages = [
            guard.by_name(
                getattr(sampler.sampling_states, name), "logits expanded_idx_mapping idx_mapping_np"
            )
            for name in ("apply_temperature", "apply_min_p", "apply_top_k_top_p")
        ]
        self._dimensions = guard.by_name(sampler.get_logprobs_dims, "idx_mapping_np")
        self._score = _function(
            GPU + "sample.logprob:compute_topk_scores",
            """logits num_logprobs sampled_token_ids logprob_token_ids_state expanded_idx_mapping
            max_per_req_token_ids logits_mode""",
        )
        self._count = _function(
            GPU + "input_batch:get_num_sampled_and_rejected",
            "num_sampled seq_lens cu_num_logits idx_mapping prefill_len",
        )
        self._scores = _function(
            "vllm.v1.outputs:LogprobsTensors",
            """logprob_token_ids logprobs selected_token_ranks cu_num_generated_tokens
            cu_num_generated_tokens_tensor""",
        )
        self._output = _function(names.OUTPUT, names.KNOWN[names.OUTPUT])
        if sampler.return_sampling_mask:
            self._masks = resolve_name(GPU + "sample.output:SamplingMaskTensors")
        self._count_nans = _function(GPU + "metrics.logits:get_num_nans", "logits")
        self._upload = _function("vllm.utils.torch_utils:async_tensor_h2d", "data device out")
        most = _function(GPU + "spec_decode.rejection_sampler:get_max_chunk_logits", "vocab_size")
        self.most_copied_rows: int = most(self._requests.vocab_size)

    def upload(self, array: np.ndarray, out: Tensor | None = None) -> Tensor:
        """Copy it to the device without waiting."""
        return self._upload(array, self._requests.device, out)

    def host_table(self, rows: int, columns: int) -> tuple[np.ndarray, Tensor]:
        """Return a table of int32 zeros, as the host and as the device address it."""
        make = _function(GPU + "buffer_utils:UvaBuffer", "size dtype")
        try:
            buffer = make((rows, columns), torch.int32)
        except RuntimeError:
            raise Unsupported("it needs pinned host memory that the GPU addresses", UNSET) from None
        return buffer.np, buffer.uva()

    def edit(self, logits: Tensor, rows: Rows) -> Tensor:
        """Run vLLM's logits processors: bias, penalties, bad words, custom ones and forcing."""
        context = self._context(
            *(rows.slots, rows.slots_np, rows.row_slots, rows.depths),
            *(rows.input_ids, rows.positions, rows.longest_lengths),
        )
        for processor in self._sampler.logits_processors:
            logits = processor.apply(logits, context)
        self._sampler.thinking_budget_state.apply(logits, context)
        return logits

    def overwrite(self, logits: Tensor, batch: Batch, warms_up: bool = False) -> None:
        """Apply allowed ids, bad words and thinking budgets to a whole batch's logits, in place.

        They only overwrite logits, with -inf or a huge value, so they need no float32 copy.
        """
        inputs, slots = cast(Any, batch.inputs), batch.slots_np
        biases, _, bad_words, *_ = self._sampler.logits_processors
        if warms_up or biases.num_allowed_token_ids.np[slots].any():
            # Without biases and stop tokens, which are ours, it does not read the positions.
            none = logits.new_zeros(self._requests.max_num_reqs, dtype=torch.int32)
            resolve_name(GPU + "sample.logit_bias:apply_logit_bias")(
                *(logits, batch.row_slots, inputs.positions),
                *(biases.num_allowed_token_ids.gpu, biases.allowed_token_ids.gpu),
                *(none, biases.logit_bias_token_ids.gpu, biases.logit_bias.gpu),
                *(none, none, none, biases.stop_token_ids.gpu),
            )
        context = self._context(
            *(batch.slots, slots, batch.row_slots, inputs.expanded_local_pos),
            *(inputs.input_ids[inputs.logits_indices], None, None),
        )
        bad_words.apply(logits, context)
        self._sampler.thinking_budget_state.apply(logits, context)

    def scale_and_filter(self, logits: Tensor, rows: Rows) -> Tensor:
        *_, filtered = (stage(logits, rows.row_slots, rows.slots_np) for stage in self._stages)
        return filtered  # The other stages work in place.

    def listed_counts(self, batch: Batch) -> tuple[int, int]:
        """The most top tokens, and the most chosen ids, whose log-probabilities a request wants."""
        return self._dimensions(batch.slots_np) or (0, 0)

    def score(self, logits: Tensor, tokens: Tensor, slots: Tensor, top: int, chosen: int) -> Scores:
        ids, mode = self._sampler.logprob_token_ids_state, self._sampler.logprobs_mode
        return self._score(logits, top, tokens, ids, slots, chosen, mode.endswith("logits"))[:3]

    def masks(self, logits: Tensor, rows: Rows, counts: Tensor, batch: Batch) -> Masks:
        """Of some of the batch's requests, from their filtered rows and their emitted tokens."""
        widest = int(self._sampler.sampling_states.top_k.np[batch.slots_np].max())
        return self._masks.from_logits(logits, rows.cu_rows, counts, widest, batch.columns)

    def count_again(self, counts: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return how many tokens each request has emitted, and how many drafts it has lost."""
        prefill_len = self._requests.prefill_len.gpu
        return self._count(counts, batch.lengths, batch.cu_rows, batch.slots, prefill_len)

    def output(self, batch: Batch, own: Output, masks: Sequence[Masks]) -> SamplerOutput:
        """`masks` are those of all the requests in order, or none."""
        if own.scores is None:
            scores = None
        elif len(batch.logits) == batch.size:
            scores = self._scores(*own.scores, None, None)
        elif self._is_adaptive:
            scores = self._scores(*own.scores, None, batch.cu_rows.clone())
        else:
            scores = self._scores(*own.scores, batch.cu_rows_np.tolist(), None)
        nans = self._count_nans(batch.logits) if self._counts_nans else None
        output = self._output(own.tokens, scores, nans, own.counts, own.rejected)
        if masks:
            output.sampling_mask_tensors = self._masks.cat(masks) if masks[1:] else masks[0]
        return output
