"""transformers' logits processors and stopping criteria: as kernel settings, or else as they are.

Only those that are known to keep no state are shown drafts. They always get the whole batch, since
some have a value for each row. One call serves the rows that are at the same column, and the
others' answers are dropped.
"""

from collections import defaultdict
from typing import Any

import torch
import transformers as hf

from .decoder import Proposal
from .grammar import Grammar
from .text import Text

# In the kernel's order, which is also the one in which transformers lists them.
_IN_KERNEL = {
    "temperature": hf.TemperatureLogitsWarper,
    "top_k": hf.TopKLogitsWarper,
    "top_p": hf.TopPLogitsWarper,
    "min_p": hf.MinPLogitsWarper,
}
# By name, as a release may lack some. A subclass may keep state, and so does not count.
_STATELESS = {
    "EncoderNoRepeatNGramLogitsProcessor", "EncoderRepetitionPenaltyLogitsProcessor",
    "EosTokenCriteria", "EpsilonLogitsWarper", "EtaLogitsWarper", "ExponentialDecayLengthPenalty",
    "ForcedBOSTokenLogitsProcessor", "ForcedEOSTokenLogitsProcessor", "InfNanRemoveLogitsProcessor",
    "LogitNormalization", "MaxLengthCriteria", "MaxTimeCriteria", "MinLengthLogitsProcessor",
    "MinNewTokensLengthLogitsProcessor", "MinPLogitsWarper", "NoBadWordsLogitsProcessor",
    "NoRepeatNGramLogitsProcessor", "RepetitionPenaltyLogitsProcessor",
    "SequenceBiasLogitsProcessor", "StopStringCriteria", "SuppressTokensAtBeginLogitsProcessor",
    "SuppressTokensLogitsProcessor", "TemperatureLogitsWarper", "TopHLogitsWarper",
    "TopKLogitsWarper", "TopPLogitsWarper", "TypicalLogitsWarper", "WatermarkLogitsProcessor",
}  # fmt: skip


def unknown(processors: list[Any], criteria: list[Any]) -> str | None:
    """Name one that has to see just the calls of plain `generate`."""
    for own in (*processors, *criteria):
        name, module = type(own).__name__, type(own).__module__
        is_known = name in _STATELESS and module.startswith("transformers.generation.")
        if not is_known and not Grammar.replaces(own):
            return name
    return None


def split_filters(processors: list[Any], samples: bool) -> tuple[list[Any], dict[str, Any]]:
    """Return the processors to run, and the settings that do the work of the last ones."""
    left = list(processors)
    settings = {"temperature": float(samples)}
    if left and type(left[-1]) is hf.LogitNormalization:
        left.pop()
    for name, kind in reversed(_IN_KERNEL.items()):
        if samples and left and type(left[-1]) is kind and _only_drops(left[-1]):
            settings[name] = getattr(left.pop(), name)
    return left, settings


def _only_drops(warper: Any) -> bool:
    keeps_one = getattr(warper, "min_tokens_to_keep", 1) == 1
    return keeps_one and getattr(warper, "filter_value", -torch.inf) == -torch.inf


def process(
    processors: list[Any], proposal: Proposal, text: Text, budgets: torch.Tensor
) -> torch.Tensor:
    """Return the target's logits after the processors, at the nodes that can still matter."""
    logits, drafts = proposal.target_logits.float(), proposal.drafts
    paths = drafts.shape.paths
    groups = defaultdict(list)
    for row, (end, budget) in enumerate(zip(text.ends.tolist(), budgets.tolist(), strict=True)):
        for depth, level in enumerate(drafts.shape.levels[:budget]):
            for place, node in enumerate(level):
                groups[end + depth, place].append((row, node))
    masks = {id(own): own.bitmask(drafts) for own in processors if isinstance(own, Grammar)}
    for (length, _), members in groups.items():
        ids, scores = text.ids[:, :length].clone(), torch.zeros_like(logits[:, 0])
        for row, node in members:
            ids[row, length - len(paths[node]) :] = drafts.tokens[row, paths[node]].clamp(min=0)
        rows, nodes = map(list, zip(*members, strict=True))
        scores[rows] = logits[rows, nodes]
        for processor in processors:
            if isinstance(processor, Grammar):
                scores[rows] = processor.masked(scores[rows], masks[id(processor)][rows, nodes])
            else:
                scores = hf.LogitsProcessorList([processor])(ids, scores)
        logits[rows, nodes] = scores[rows]
    return logits


def split_criteria(criteria: list[Any], max_length: int) -> tuple[list[Any], list[int], int]:
    """Return the criteria to run, and the stop tokens and length that do the work of the others."""
    left, stops, lengths = [], [], []
    for criterion in criteria:
        if type(criterion) is hf.EosTokenCriteria:
            stops += criterion.eos_token_id.flatten().tolist()
        elif type(criterion) is hf.MaxLengthCriteria:
            lengths.append(criterion.max_length)
        else:
            left.append(criterion)
    return left, stops, min(lengths, default=max_length)


def stop(criteria: list[Any], text: Text, old_ends: torch.Tensor) -> torch.Tensor:
    """Cut each text at the first new token that meets a criterion, and return which were."""
    stopped = torch.zeros_like(text.ends, dtype=torch.bool)
    spans = zip(old_ends.tolist(), text.ends.tolist(), strict=True)
    for length in sorted({n + 1 for old, new in spans for n in range(old, new)}):
        met = hf.StoppingCriteriaList(criteria)(text.ids[:, :length], None)
        met = met & (old_ends < length) & (length <= text.ends)
        text.ends, stopped = text.ends.masked_fill(met, length), stopped | met
    return stopped
