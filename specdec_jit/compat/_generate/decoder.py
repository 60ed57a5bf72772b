"""One speculative step after another. A chain is a tree of width 1."""

import itertools
import operator
from dataclasses import dataclass
from typing import Any

import torch

from ..._ops.draft import draw_children
from ..._ops.propose import propose
from ..._ops.tree_utils import tree_mask, tree_positions
from ..._ops.verify import verify_chain, verify_tree
from ..._result import VerifyResult
from ..._sampling import Sampling
from ..._seeds import Ints
from ..._sparse import LONGEST_LIST, SparseProbs
from .model import Model
from .text import Text


class Drafter:
    """How to draft. `widths` gives the children of every node, level by level.

    Sampled drafts come from lists of `keep` tokens, or with a `keep` of 0 from whole rows.
    """

    def __init__(
        self,
        widths: tuple[int, ...],
        drafting: str | None,
        temperature: float,
        seed: Ints,
        keep: int,
    ) -> None:
        if any(type(width) is not int or width < 1 for width in widths):
            raise ValueError(f"drafts must have widths of at least 1, got {widths}")
        if sum(itertools.accumulate(widths, operator.mul)) >= 1024:
            raise ValueError("drafts makes more than 1023 drafts a step")
        self.widths, self.drafting = widths, drafting
        self.temperature, self.seed = temperature, seed
        self.samples, length = bool(drafting and temperature), max((keep, *widths))
        self.keep = length if self.samples and keep and length <= LONGEST_LIST else 0
        self.levels, self.parents = [range(1)], [-1]
        for width in widths:
            self.parents += [node for node in self.levels[-1] for _ in range(width)]
            self.levels.append(range(self.levels[-1].stop, len(self.parents)))


@dataclass(frozen=True)
class Proposal:
    drafter: Drafter
    tokens: torch.Tensor
    parents: torch.Tensor
    target_logits: torch.Tensor
    q: torch.Tensor | SparseProbs | None
    """A row of draft logits or a list for each node, unless the drafts are fixed."""
    offset: torch.Tensor

    def verify(self, rule: str = "token", logprobs: bool = False, **settings: Any) -> VerifyResult:
        """`settings` are fields of a `Sampling`."""
        logits, q, drafter = self.target_logits, self.q, self.drafter
        settings = {"seed": drafter.seed, "offset": self.offset, **settings}
        options: dict[str, Any] = {"rule": rule, "logprobs": logprobs}
        options["sampling"] = Sampling(**settings)
        is_chain = set(drafter.widths) <= {1}
        rows = slice(-1 if is_chain else None)
        if isinstance(q, SparseProbs):
            options["draft_probs"] = SparseProbs(q.ids[:, rows], q.probs[:, rows])
        elif q is not None:
            options |= {"draft_logits": q[:, rows], "draft_temperature": drafter.temperature}
        if is_chain:
            return verify_chain(logits, self.tokens[:, 1:], **options)
        drafting = None if q is None else drafter.drafting
        return verify_tree(logits, self.tokens, self.parents, drafting=drafting, **options)


class Decoder:
    def __init__(self, target: Any, draft: Any, text: Text) -> None:
        last = text.ids.shape[1] - 2  # the token in the last column is never fed
        draft_limit = getattr(draft.config.get_text_config(), "max_position_embeddings", None)
        self.text = text
        self._target = Model("the model", target, text, last)
        self._draft = Model("draft_model", draft, text, min(last, (draft_limit or last + 1) - 1))
        self._size = min(model.config.get_text_config().vocab_size for model in (target, draft))

    def propose(self, drafter: Drafter, **settings: Any) -> Proposal:
        """Draft a tree under the last token of each text, and run the target on them once.

        `settings` are the fields of the target's `Sampling`, which a drafter with lists follows.
        """
        text = self.text
        parents = torch.tensor(drafter.parents, device=text.ids.device)
        depths, mask = tree_positions(parents), tree_mask(parents)
        tokens = text.ids.gather(1, text.ends[:, None] - 1).repeat(1, len(parents))
        own: dict[str, Any] = {"temperature": drafter.temperature, "seed": drafter.seed}
        own["offset"] = text.ends
        q: Any = None
        if drafter.keep:
            q = SparseProbs.empty(len(tokens), len(parents), drafter.keep, tokens.device)
        for level, width in zip(drafter.levels, drafter.widths, strict=False):
            nodes = slice(level.start, level.stop)
            rows = self._draft.feed(tokens[:, nodes], depths[nodes], mask[nodes, : level.stop])
            rows = rows[..., : self._size]
            if drafter.keep:
                children, _ = propose(
                    *(rows, level.start),
                    sampling=Sampling(**settings | own),
                    keep=drafter.keep,
                    out=q,
                    children=width,
                    drafting=drafter.drafting,
                    draft_tokens=tokens,
                    parents=parents,
                )
            else:
                numbers = torch.tensor(level, device=rows.device)
                children = draw_children(rows, numbers, width, drafting=drafter.drafting, **own)
                if drafter.samples:
                    q = rows.new_zeros(*tokens.shape, rows.shape[2]) if q is None else q
                    q[:, nodes] = rows
            tokens[:, level.stop : level.stop + len(level) * width] = children.flatten(1)
        logits = self._target.feed(tokens, depths, mask)
        return Proposal(drafter, tokens, parents, logits, q, text.ends)

    def accept(self, result: VerifyResult) -> None:
        path, root = result.nodes, self.text.ends - 1
        if path is None:
            path = torch.arange(result.tokens.shape[1], device=root.device)
            path = path.where(path <= result.num_accepted[:, None], -1)
        self.text.append(result.tokens)
        for model in (self._target, self._draft):
            model.keep(path.long(), root)
