"""A tiny pair of language models, whose law over whole texts is known exactly."""

import itertools

import torch

import oracle
from helpers import INF, draw


class Toy:
    """Random logits for each prefix, of up to `length - 1` tokens."""

    def __init__(self, size=4, length=4, holes=0.15):
        self.size, self.length = size, length
        prefixes = (size + 1) ** length
        device = torch.get_default_device()  # the models are the same on all of them
        self.target = torch.randn(prefixes, size, device="cpu").to(device)
        self.draft = self.target * 0.5 + torch.randn(prefixes, size, device="cpu").to(device)
        for logits in (self.target, self.draft):
            hole = (torch.rand(prefixes, size, device="cpu") < holes).to(device) & (
                logits < logits.amax(-1, keepdim=True)
            )
            logits[hole] = -INF

    def extend(self, prefix, token):
        """Prefixes are numbers, and the empty one is 0. Past `length` they are arbitrary."""
        return (prefix * (self.size + 1) + token + 1) % len(self.target)

    def prefixes(self, tokens):
        """The prefix before each column of `tokens`, and after the last."""
        columns = [tokens.new_zeros(len(tokens), dtype=torch.int64)]
        for column in tokens.T:
            columns.append(torch.where(column < 0, columns[-1], self.extend(columns[-1], column)))
        return torch.stack(columns, 1)

    def draft_chains(self, start, drafts, temperature):
        """Return the drafts that follow the prefixes `start`, and the prefix at each node."""
        prefixes, tokens = [start], []
        for _ in range(drafts):
            tokens.append(draw(oracle.law(self.draft[prefixes[-1]], temperature)))
            prefixes.append(self.extend(prefixes[-1], tokens[-1]))
        return torch.stack(tokens, 1), torch.stack(prefixes, 1)

    def draft_trees(self, start, parents, draw_children):
        """The same for trees. `draw_children(logits, count, node)` gives a node's children."""
        tokens = start.new_zeros(len(start), len(parents))
        prefixes = start[:, None].repeat(1, len(parents))
        for node in sorted(set(parents[1:])):
            children = [n for n, parent in enumerate(parents) if parent == node]
            drawn = draw_children(self.draft[prefixes[:, node]], len(children), node)
            tokens[:, children] = drawn.long()
            prefixes[:, children] = self.extend(prefixes[:, node, None], drawn)
        return tokens, prefixes

    def joint_law(self, **settings):
        texts = torch.tensor(list(itertools.product(range(self.size), repeat=self.length)))
        laws = oracle.law(self.target, **settings)[self.prefixes(texts)[:, :-1]]
        return laws.gather(2, texts[..., None]).prod(1).flatten()

    def complete(self, emitted, **settings):
        """Continue each text (-1 is skipped) with the target, and number it as `joint_law` does."""
        emitted = emitted.long().gather(1, (emitted < 0).int().argsort(dim=1, stable=True))
        emitted = torch.nn.functional.pad(emitted, (0, self.length), value=-1)
        laws = oracle.law(self.target, **settings)
        prefix = number = emitted.new_zeros(len(emitted))
        for column in emitted.T[: self.length]:
            token = torch.where(column < 0, draw(laws[prefix]), column)
            prefix, number = self.extend(prefix, token), number * self.size + token
        return number
