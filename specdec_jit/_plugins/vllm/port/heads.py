"""Where a drafter applies its LM head."""

from pkgutil import resolve_name
from typing import Any

from torch import Tensor

from ...._ops.drafter_heads import Heads, Projection
from ...._types.probs import LONGEST_LIST
from ...core import guard
from . import names


class DraftProcessors:
    """The drafter's own `LogitsProcessor`s. The target's are never touched."""

    def __init__(self, runner: Any) -> None:
        speculator, processor = runner.speculator, resolve_name(names.PROCESSOR)
        kind = f"{type(speculator).__module__}:{type(speculator).__name__}"
        # DSpark adds a bias that can lift any token, unless it keeps only the head's best ones.
        self.least_keep: int = (kind == names.DSPARK and speculator._draft_topk) or 0
        is_known = kind in names.SPECULATORS or 0 < self.least_keep <= LONGEST_LIST
        own = {*speculator.model.modules()} - {*runner.get_model().modules()} if is_known else ()
        self._calls = {
            module: guard.Parameters(
                *(names.VLLM.log, module._get_logits),
                needed="hidden_states lm_head embedding_bias",
                others="skip_gather",
            )
            for module in own
            if isinstance(module, processor)
        }
        self._group = resolve_name("vllm.distributed.parallel_state:get_tp_group")

    def install(self, heads: Heads) -> None:
        for module, call in self._calls.items():
            module._get_logits = self._stand_in(module, call, heads)

    def _stand_in(self, processor: Any, call: guard.Parameters, heads: Heads) -> Any:
        stock = processor._get_logits

        def get_logits(*args: Any, **keywords: Any) -> Tensor:
            given = call.read(args, keywords)
            if given is None or given.get("skip_gather") or not _is_plain(given["lm_head"]):
                return stock(*args, **keywords)
            weight, ranks = given["lm_head"].weight, given["lm_head"].tp_size
            use = Projection(
                *(
                    given["hidden_states"],
                    weight,
                    min(processor.org_vocab_size, ranks * len(weight)),
                ),
                stock=lambda states: stock(**given | {"hidden_states": states}),
                bias=given["embedding_bias"],
                is_final=processor.scale == 1 and processor.soft_cap is None,
            )
            if ranks > 1:
                group = self._group()
                use = use._replace(
                    rank=group.rank_in_group, gather=lambda x: group.all_gather(x, 0)
                )
            return heads.rows(use)

        return get_logits


def _is_plain(head: Any) -> bool:
    """A quantised head is already cheap, and has no weight that we could rescore."""
    return type(getattr(head, "quant_method", None)).__name__.startswith("Unquantized")
