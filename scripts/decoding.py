"""Speculative decoding of one text with two Hugging Face models. A chain is a tree of width 1."""

import inspect
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import DynamicCache

import specdec_jit


@dataclass(frozen=True)
class Options:
    widths: tuple[int, ...] = (1, 1, 1, 1)
    """The children of every node, level by level."""
    drafting: str | None = "without_replacement"
    rule: str = "block"
    temperature: float = 0.8
    filters: dict[str, Any] = field(default_factory=dict)
    seed: int = 0


@dataclass(frozen=True)
class Proposal:
    tokens: torch.Tensor
    parents: torch.Tensor
    target_logits: torch.Tensor
    draft_logits: torch.Tensor
    offset: int


class Model:
    """A language model and its KV cache."""

    def __init__(self, model: Any) -> None:
        self.model, self.cache = model, DynamicCache()
        renamed = "cache" in inspect.signature(model.forward).parameters
        self.fixed = {"cache" if renamed else "past_key_values": self.cache, "use_cache": True}

    def __len__(self) -> int:
        return self.cache.get_seq_length()

    def crop(self, length: int) -> None:
        if length < len(self):
            self.cache.crop(length - len(self))

    def catch_up(self, text: list[int]) -> None:
        """Make the cache hold `text`, whose start it holds already."""
        self.crop(len(text))
        if missing := text[len(self) :]:
            self.model(torch.tensor([missing], device=self.model.device), **self.fixed)

    def feed(
        self, tokens: torch.Tensor, positions: torch.Tensor, sees: torch.Tensor
    ) -> torch.Tensor:
        """Return the logits of tree nodes that see the text, and what `sees` says of the tree."""
        hidden = torch.nn.functional.pad(~sees, (len(self) + len(sees) - sees.shape[1], 0))
        mask = hidden.to(self.model.dtype) * torch.finfo(self.model.dtype).min
        inputs = {"attention_mask": mask[None, None], "position_ids": positions[None]}
        return self.model(tokens.clamp(min=0), **inputs, **self.fixed).logits

    def keep_path(self, nodes: torch.Tensor, start: int) -> None:
        """Of a tree whose root is at `start`, keep the nodes of a path that this model has seen."""
        if len(self) <= start:
            return
        nodes = nodes.where(nodes < len(self) - start, -1)
        moves = specdec_jit.compaction(nodes, start)
        for layer in self.cache.layers:
            for entries in (layer.keys, layer.values):
                entries[:, :, moves.destination[0]] = entries[:, :, moves.source[0]]
        self.crop(start + int((nodes >= 0).sum()))


class Decoder:
    def __init__(self, target: Any, draft: Any, prompt: list[int]) -> None:
        self.target, self.draft, self.text = Model(target), Model(draft), list(prompt)
        self.device = target.device
        self.size = min(model.get_output_embeddings().out_features for model in (target, draft))

    @torch.inference_mode()
    def propose(self, options: Options) -> Proposal:
        """Draft a tree under the last token of the text, and run the target on it once."""
        levels, links = [range(1)], [-1]
        for width in options.widths:
            links += [node for node in levels[-1] for _ in range(width)]
            levels.append(range(levels[-1].stop, len(links)))
        parents = torch.tensor(links, device=self.device)
        positions = specdec_jit.tree_positions(parents, len(self.text) - 1)
        mask = specdec_jit.tree_mask(parents)
        tokens = parents.new_full((1, len(links)), self.text[-1])
        draft_logits = torch.zeros(1, len(links), self.size, device=self.device)
        for model in (self.target, self.draft):
            model.catch_up(self.text[:-1])
        for level, below, width in zip(levels, levels[1:], options.widths, strict=False):
            own = slice(level.start, level.stop)
            rows = self.draft.feed(tokens[:, own], positions[own], mask[own, : level.stop])
            draft_logits[:, own] = rows[..., : self.size]
            tokens[:, below.start : below.stop] = specdec_jit.draw_children(
                *(draft_logits[:, own], torch.tensor(level, device=self.device), width),
                drafting=options.drafting,
                temperature=options.temperature,
                seed=options.seed,
                offset=len(self.text),
            ).flatten(1)
        logits = self.target.feed(tokens, positions, mask)
        return Proposal(tokens, parents, logits, draft_logits, len(self.text))

    @torch.inference_mode()
    def accept(self, result: specdec_jit.VerifyResult) -> None:
        if status := specdec_jit.Status(int(result.status)):
            raise RuntimeError(f"verification reported {status!r}")
        nodes = result.nodes
        if nodes is None:
            nodes = torch.arange(int(result.num_accepted) + 1, device=self.device)[None]
        for model in (self.target, self.draft):
            model.keep_path(nodes, len(self.text) - 1)
        self.text += result.tokens[result.tokens >= 0].tolist()


def verify(proposal: Proposal, options: Options, **more: Any) -> specdec_jit.VerifyResult:
    logits, tokens, q = proposal.target_logits, proposal.tokens, proposal.draft_logits
    settings: dict[str, Any] = {"rule": options.rule, "temperature": options.temperature}
    settings |= {"seed": options.seed, "offset": proposal.offset, **options.filters, **more}
    if set(options.widths) <= {1}:
        return specdec_jit.verify_chain(
            logits, tokens[:, 1:], q[:, :-1] if options.drafting else None, **settings
        )
    return specdec_jit.verify_tree(
        logits,
        tokens,
        proposal.parents,
        q if options.drafting else None,
        drafting=options.drafting,
        **settings,
    )


def expected_tokens(proposal: Proposal, options: Options, rule: str, seeds: int = 8) -> float:
    """How many tokens a rule makes of these drafts, averaged over the verifier's own luck."""
    results = (verify(proposal, options, rule=rule, seed=seed) for seed in range(seeds))
    return 1 + sum(int(result.num_accepted) for result in results) / seeds
