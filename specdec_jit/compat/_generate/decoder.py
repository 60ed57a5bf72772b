"""One speculative step: the target's pass over the drafts, and their verification."""

from dataclasses import dataclass
from typing import Any

import torch

from ..._ops.verify import verify_chain, verify_tree
from ..._types.result import VerifyResult
from ..._types.sampling import Sampling
from .drafters import Drafter
from .model import Model
from .text import Text
from .tree import Drafts


@dataclass(frozen=True)
class Proposal:
    drafts: Drafts
    target_logits: torch.Tensor
    token_bitmask: torch.Tensor | None = None

    def verify(self, rule: str = "token", logprobs: bool = False, **settings: Any) -> VerifyResult:
        """`settings` are fields of a `Sampling`."""
        logits, drafts, q = self.target_logits, self.drafts, self.drafts.q
        options: dict[str, Any] = {"rule": rule, "logprobs": logprobs}
        options |= {"sampling": Sampling(**settings), "token_bitmask": self.token_bitmask}
        if drafts.shape.is_chain:
            q = drafts.q_of_first(logits.shape[1] - 1)
            return verify_chain(
                logits, drafts.tokens[:, 1:], draft_probs=q, tuner=drafts.tuner, **options
            )
        options |= {"draft_probs": q, "drafting": None if q is None else drafts.drafting}
        return verify_tree(logits, drafts.tokens, drafts.shape.parents, **options)


@dataclass(frozen=True)
class Decoder:
    text: Text
    target: Model
    drafter: Drafter

    def propose(self, budgets: list[int], settings: dict[str, Any]) -> Proposal:
        """Draft under the last token of each text, and run the target on all that once."""
        drafts = self.drafter.draft(budgets, settings)
        logits = self.target.feed(drafts.tokens, drafts.shape, range(len(drafts.shape.paths)))
        return Proposal(drafts, logits)

    def accept(self, result: VerifyResult) -> None:
        path, root = result.nodes, self.text.ends - 1
        if path is None:
            path = torch.arange(result.tokens.shape[1], device=root.device)
            path = path.where(path <= result.num_accepted[:, None], -1)
        self.text.append(result.tokens)
        self.target.keep(path.long(), root)
        self.drafter.accept(path.long(), root)
