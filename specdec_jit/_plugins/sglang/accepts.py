"""The hooks. Each gets SGLang's own function first, and calls it for a step it cannot serve."""

from collections.abc import Callable
from itertools import product
from typing import Any

import torch
from sglang.srt.layers.dp_attention import is_dp_attention_enabled
from sglang.srt.runtime_context import get_exec, get_parallel, get_spec
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from ..._ops.history import TokenHistory, table_of
from ..._sparse import LONGEST_LIST, SparseProbs
from ..._variants import warm_up
from . import support
from .edits import Edits, can_wait, postpone
from .step import block_outputs, settings_of, tree_outputs, verify

Stock = Callable[..., Any]


def _rule(is_block: bool) -> str:
    return "block" if is_block else "token"


class Plugin:
    def __init__(self) -> None:
        self.is_active = True
        self._postponed: Edits | None = None
        self.hooks: dict[str, Callable[..., Any]] = {
            support.STAGES: self._run_stages,
            support.COMMIT: self._commit,
            support.EAGLE: self._accept_tree,
            support.DFLASH: self._accept_fixed_block,
            support.SELECTOR: self._accept_listed_block,
            support.DSPARK: self._accept_dspark_block,
        }

    def warm_up(self, algorithm: Any, size: int, device: str) -> None:
        """Make a call of each kind that a server with this algorithm needs."""
        spec = get_spec()
        logits, q = torch.zeros(2, size, device=device), torch.ones(1, 1, size, device=device)
        ids = torch.zeros(1, 2, dtype=torch.int64, device=device)
        rule = _rule(spec.speculative_use_block_verification)
        draftings: list[dict[str, Any]] = [{}]
        if algorithm.is_ngram() or (spec.speculative_eagle_topk or 1) > 1:
            draftings = [{"links": (ids.new_tensor([[1, -1]]), ids - 1)}]
        elif algorithm.is_dflash():
            lists = SparseProbs(ids[:, None, :1], q[..., :1])
            draftings.append({"draft_probs": lists, "rule": rule})
        elif algorithm.is_dspark():
            draftings += [{"draft_logits": rows, "rule": rule} for rows in (q, q.bfloat16())]
        elif spec.speculative_use_rejection_sampling:
            draftings.append({"draft_probs": q, "rule": rule})
        penalised = {"presence_penalty": 1, "history": table_of(TokenHistory(1, size, device))}
        kinds: list[dict[str, Any]] = [{}, {"top_k": 1}, penalised]
        with warm_up():
            for drafting, settings in product(draftings, kinds):
                result = verify(logits, ids, settings | {"seed": 0}, None, **drafting)
                tree_outputs(result, 2)

    def _serves(self, info: Any) -> bool:
        return self.is_active and not info.facts.watermark and support.is_exact(get_spec())

    def _edits_for(self, logits: torch.Tensor, is_served: bool) -> Edits | None:
        """Every accept calls this, so that postponed edits are made in one way or the other."""
        edits, self._postponed = self._postponed, None
        if edits is not None and not is_served:
            edits.apply(logits)
        return edits

    def _run_stages(self, stock: Stock, step: Any, logits: torch.Tensor, **given: Any) -> Any:
        info = step.batch.sampling_info
        # Greedy blocks, other plugins' algorithms and megakernels have accepts of their own.
        reaches_a_hook = (
            not (step.rows.is_block and info.facts.all_greedy)
            and isinstance(step.batch.spec_algorithm, SpeculativeAlgorithm)
            and not get_exec().kernel.enable_nvidia_megakernel
        )
        if not (self._serves(info) and reaches_a_hook and can_wait(step)):
            return stock(step, logits, **given)
        self._postponed = postpone(step, logits, given["grammar_mask"])
        return logits, info

    def _commit(self, stock: Stock, *args: Any, **given: Any) -> Any:
        if self._postponed is not None:
            raise RuntimeError(
                "specdec_jit was to apply this step's penalties and grammars, but other code has "
                "accepted the drafts without them. Unset SPECDEC_JIT_PLUGIN for this model."
            )
        return stock(*args, **given)

    def _accept_tree(self, stock: Stock, **given: Any) -> Any:
        """EAGLE, MTP, standalone and n-gram drafts."""
        drafts, info, logits = map(given.__getitem__, _TREE_INPUTS)
        spec, is_chain = get_spec(), drafts.tree_topk == 1
        has_q = spec.speculative_use_rejection_sampling and not info.facts.all_greedy
        is_served = (
            self._serves(info)
            and given["vocab_shard"] is None
            and (not has_q or (is_chain and drafts.draft_probs is not None))
        )
        edits = self._edits_for(logits, is_served)
        if not is_served:
            return stock(**given)
        links = None if is_chain else (drafts.retrieve_next_token, drafts.retrieve_next_sibling)
        drafting = {}
        if has_q:
            rule = _rule(spec.speculative_use_block_verification)
            drafting = {"draft_probs": drafts.draft_probs, "rule": rule}
        settings = settings_of(info, given["batch"].seq_lens)
        result = verify(logits, given["candidates"], settings, edits, links, **drafting)
        buffer, outputs = tree_outputs(result, drafts.max_tree_depth)
        if not info.facts.all_greedy:
            _share_with_other_ranks(buffer)
        return outputs

    def _accept_fixed_block(self, stock: Stock, **given: Any) -> Any:
        """DFlash and DFly with drafts that they chose by argmax."""
        info, logits = given["sampling_info"], given["next_token_logits"]
        is_served = self._serves(info) and all(given.get(name) is None for name in _OVERRIDES)
        edits = self._edits_for(logits, is_served)
        if not is_served:
            return stock(**given)
        result = verify(logits, given["candidates"], settings_of(info, None), edits)
        return block_outputs(result, None)[:2]

    def _accept_listed_block(self, stock: Stock, worker: Any, **given: Any) -> Any:
        """DFlash with drafts that it sampled from a few candidates each."""
        info, logits = given["sampling_info"], given["next_token_logits"]
        lists = SparseProbs(given["candidate_ids"], given["q_rows"])
        is_served = self._serves(info) and lists.ids.shape[-1] <= LONGEST_LIST
        edits = self._edits_for(logits, is_served)
        if not is_served:
            return stock(worker, **given)
        drafting: Any = {"draft_probs": lists, "rule": _rule(worker._block_verification)}
        result = verify(logits, given["candidates"], settings_of(info, None), edits, **drafting)
        return block_outputs(result, given.get("cutoff_verify_lens"))

    def _accept_dspark_block(self, stock: Stock, **given: Any) -> Any:
        info, logits, block = given["sampling_info"], given["target_logits"], given["draft_block"]
        has_whole_q = block.greedy_draft or block.vocab_shard is None
        is_served = self._serves(info) and has_whole_q and not info.facts.all_greedy
        edits = self._edits_for(logits, is_served)
        if not is_served:
            return stock(**given)
        drafting: dict[str, Any] = {}
        if not block.greedy_draft:
            drafting = {
                "draft_logits": block.corrected_logits[..., : logits.shape[-1]],
                "draft_temperature": block.temperatures,
                "rule": _rule(given.get("block_verification", False)),
            }
        result = verify(logits, given["candidates"], settings_of(info, None), edits, **drafting)
        layout = given.get("cutoff_layout")
        return block_outputs(result, None if layout is None else layout.verify_lens)


_TREE_INPUTS = "verify_input", "sampling_info", "next_token_logits"
_OVERRIDES = (
    "threshold_single", "threshold_acc", "uniform_samples", "uniform_samples_for_final_sampling",
)  # fmt: skip


def _share_with_other_ranks(buffer: torch.Tensor) -> None:
    """As in SGLang, all ranks take the first one's draws. The callers of blocks do this too."""
    parallel = get_parallel()
    group = parallel.attn_tp_group if is_dp_attention_enabled() else parallel.tp_group
    if group.world_size > 1:
        group.broadcast(buffer, src=0)
