"""Reads the calls that SGLang makes of the hooked functions, and tells which ones we can serve."""

from operator import attrgetter
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._types.probs import LONGEST_LIST, SparseProbs
from ...core import guard
from . import names
from .logits import StepLogits
from .names import KNOWN, SGLANG
from .stages import Stages

_OVERRIDES = (
    "threshold_single", "threshold_acc", "uniform_samples", "uniform_samples_for_final_sampling",
)  # fmt: skip

Given = dict[str, Any]


class Call(NamedTuple):
    """One verification."""

    logits: Tensor  # [B * N, V]
    candidates: Tensor  # [B, N], with the root
    settings: dict[str, Any]  # the fields of a `Sampling`. A `top_k` of 1 stands for greedy.
    drafting: dict[str, Any]  # q and the rule, as `verify_chain` takes them
    links: tuple[Tensor, Tensor] | None = None  # each node's first child and next sibling
    depths: int = 0  # of the outputs for a tree. A block has outputs of another form.
    most_tokens: Tensor | None = None  # that each block may emit
    counts_trimmed: bool = True  # whether a block's outputs include the drafts that this has cut


class Committed(NamedTuple):
    """A step whose drafts have been accepted."""

    requests: int
    is_block: bool
    has_logprobs: bool

    @classmethod
    def of(cls, step: Any) -> "Committed":
        return cls(len(step.batch.reqs), step.rows.is_block, step.batch.return_logprob)


def rule_of(is_block: bool) -> str:
    return "block" if is_block else "token"


def _settings_of(info: Any, lengths: Tensor | None = None) -> dict[str, Any]:
    """SGLang's seeds apply only where it has the lengths."""
    facts = info.facts
    if facts.all_greedy:
        return {"temperature": 0.0}
    settings = {
        "temperature": info.temperatures.view(-1),
        "top_k": info.top_ks if facts.need_top_k else None,
        "top_p": info.top_ps if facts.need_top_p else None,
        "min_p": info.min_ps if facts.need_min_p else None,
    }
    if info.sampling_seeds is not None and lengths is not None:
        settings |= {"seed": info.sampling_seeds.view(torch.int64), "offset": lengths}
    return settings


class Release:
    def __init__(self) -> None:
        for name, fields in names.READ.items():
            guard.expect_names(resolve_name(name), fields)
        for name, parameters in names.CALLED.items():
            guard.expect_positions(resolve_name(name), parameters)
        resolve_name(names.ADJUST), resolve_name(names.COMMIT)
        self._calls = {
            name: guard.Parameters(SGLANG.log, resolve_name(name), *KNOWN[name])
            for name in (names.STAGES, *names.ACCEPTS)
        }
        self._fields = {name: _unknown_fields(name) for name in KNOWN.keys() - self._calls.keys()}
        self.trees = guard.Reads(SGLANG.log, resolve_name(names.TREE))
        self._context = resolve_name("sglang.srt.runtime_context")
        self._algorithms = resolve_name(names.SPECULATIVE + "spec_info:SpeculativeAlgorithm")
        self._readers = {
            names.EAGLE: self._tree,
            names.DFLASH: self._fixed_block,
            names.SELECTOR: self._listed_block,
            names.DSPARK: self._dspark_block,
        }

    def check_options(self) -> None:
        """They exist only in a running server."""
        self._is_exact(), self._context.get_exec().kernel.enable_nvidia_megakernel
        attrgetter("speculative_use_rejection_sampling", "speculative_use_block_verification")(
            self._context.get_spec()
        )

    def stages(self, args: tuple[Any, ...], keywords: Given, wide: StepLogits) -> Stages | None:
        """Return them if they can be left to the launch of an accept that we will serve."""
        given = self._calls[names.STAGES].read(args, keywords)
        if given is None or self._fields[names.STEP].are_set_in(step := given["self"]):
            return None
        batch, info = step.batch, step.batch.sampling_info
        # Greedy blocks, other plugins' algorithms and megakernels have accepts of their own.
        reaches_a_hook = (
            not (step.rows.is_block and info.facts.all_greedy)
            and isinstance(batch.spec_algorithm, self._algorithms)
            and not self._context.get_exec().kernel.enable_nvidia_megakernel
        )
        has_later_stage = info.facts.custom_logit_processor or info.facts.sanitize
        is_watermarked = step.watermark is not None
        if has_later_stage or is_watermarked or not (reaches_a_hook and self._serves(info, batch)):
            return None
        records = {names.PENALTY_ROWS: info.penalties, names.BIAS_ROWS: info.logit_bias}
        if any(self._fields[name].are_set_in(own) for name, own in records.items()):
            return None
        return Stages(step, given["logits"], given["grammar_mask"], wide)

    def accept(self, name: str, args: tuple[Any, ...], keywords: Given) -> Call | None:
        """Return None for a call that is SGLang's to serve."""
        given = self._calls[name].read(args, keywords)
        if given is None or not self._serves(given["sampling_info"], given.get("batch")):
            return None
        return self._readers[name](given, given["sampling_info"])

    def sampling_info_of(self, name: str, args: tuple[Any, ...], keywords: Given) -> object:
        return self._calls[name].bind(args, keywords)["sampling_info"]

    def _is_exact(self) -> bool:
        """Lower thresholds ask for a lossy rule. A running server can change them."""
        spec = self._context.get_spec()
        return (
            spec.speculative_accept_threshold_single == spec.speculative_accept_threshold_acc == 1
        )

    def _serves(self, info: Any, batch: Any) -> bool:
        """SGLang's post-verify graphs pass stand-ins, which lack what such a step cannot have."""
        fields = self._fields
        if fields[names.INFO].are_set_in(info) or fields[names.FACTS].are_set_in(info.facts):
            return False
        requests = getattr(batch, "reqs", ()) if fields[names.REQUEST].defaults else ()
        if any(fields[names.REQUEST].are_set_in(own.sampling_params) for own in requests):
            return False
        # A token has to lie in the sampling mask, whose cut among ties only SGLang's kernels know.
        has_masks = getattr(info, "sampling_mask_batch_indices", None) is not None
        return not (has_masks or info.facts.watermark) and self._is_exact()

    def _tree(self, given: Given, info: Any) -> Call | None:
        """EAGLE, MTP, standalone and n-gram drafts."""
        tree, spec = given["verify_input"], self._context.get_spec()
        if given["vocab_shard"] is not None or self.trees.are_set_in(tree):
            return None
        is_chain, drafting = tree.tree_topk == 1, {}
        if spec.speculative_use_rejection_sampling and not info.facts.all_greedy:
            if not is_chain or tree.draft_probs is None:
                return None
            rule = rule_of(spec.speculative_use_block_verification)
            drafting = {"draft_probs": tree.draft_probs, "rule": rule}
        return Call(
            *(given["next_token_logits"], given["candidates"]),
            *(_settings_of(info, given["batch"].seq_lens), drafting),
            links=None if is_chain else (tree.retrieve_next_token, tree.retrieve_next_sibling),
            depths=tree.max_tree_depth,
        )

    def _fixed_block(self, given: Given, info: Any) -> Call | None:
        """DFlash and DFly with drafts that they chose by argmax."""
        if any(given.get(name) is not None for name in _OVERRIDES):
            return None
        logits, candidates = given["next_token_logits"], given["candidates"]
        return Call(logits, candidates, _settings_of(info), {}, counts_trimmed=False)

    def _listed_block(self, given: Given, info: Any) -> Call | None:
        """DFlash with drafts that it sampled from a few candidates each."""
        lists = SparseProbs(given["candidate_ids"], given["q_rows"])
        is_block = getattr(given["self"], "_block_verification", None)
        if lists.ids.shape[-1] > LONGEST_LIST or is_block is None:
            return None
        return Call(
            *(given["next_token_logits"], given["candidates"], _settings_of(info)),
            drafting={"draft_probs": lists, "rule": rule_of(is_block)},
            most_tokens=given["cutoff_verify_lens"],
        )

    def _dspark_block(self, given: Given, info: Any) -> Call | None:
        logits, block, layout = given["target_logits"], given["draft_block"], given["cutoff_layout"]
        has_whole_q = block.greedy_draft or block.vocab_shard is None
        if info.facts.all_greedy or not has_whole_q or self._fields[names.BLOCK].are_set_in(block):
            return None
        drafting = {}
        if not block.greedy_draft:
            drafting = {
                "draft_logits": block.corrected_logits[..., : logits.shape[-1]],
                "draft_temperature": block.temperatures,
                "rule": rule_of(given["block_verification"]),
            }
        most = None if layout is None else layout.verify_lens
        return Call(logits, given["candidates"], _settings_of(info), drafting, most_tokens=most)


def _unknown_fields(name: str) -> guard.Unknowns:
    record, (read, others) = resolve_name(name), KNOWN[name]
    guard.expect_names(record, read)
    plain = None
    if name == names.REQUEST:
        (plain := record()).normalize(None)
    return guard.Unknowns.of(SGLANG.log, record, f"{read} {others}", plain)
