"""What sampled drafts with a sparse q cost beside fixed ones: to verify, and to draw."""

import dataclasses
from functools import partial
from itertools import product
from typing import Any

import torch

import specdec_jit

from . import chains, trees
from . import harness as h
from .chain_pipelines import Chains, Mode, Pipelines, Shape

MODES = "temp", "top-p", "top-k+p"
SIZE, DRAFTS = 151936, 3


def chain(batch: int, mode: Mode) -> h.Case:
    """Each input has argmax drafts, and drafts that `propose` drew from the same draft logits."""
    shape = Shape(batch, DRAFTS, SIZE)
    pipelines = Pipelines(shape, mode)

    def make() -> tuple[Chains, Chains, specdec_jit.SparseProbs]:
        made = chains.make(shape, dataclasses.replace(mode, sampled=True), chains.DRAFTERS["good"])
        sampling = specdec_jit.Sampling(**pipelines.settings(made))
        tokens, q = specdec_jit.propose(made.draft, 0, sampling=sampling)
        fixed = dataclasses.replace(made, draft=None, tokens=made.draft.argmax(-1).int())
        return fixed, dataclasses.replace(fixed, tokens=tokens), q

    runners: dict[str, h.Runner] = {
        "ours": lambda own: pipelines.ours(own[1], draft_probs=own[2]._replace(drawn=None)),
        "ours checked": lambda own: pipelines.ours(own[1], draft_probs=own[2]),
        "ours fixed": lambda own: pipelines.ours(own[0]),
    }
    inputs = h.rotation(make, (DRAFTS + 1) * shape.level_bytes)
    return h.Case(inputs, runners, None, h.tokens_per_step)


def tree(batch: int, rule: str) -> h.Case:
    fixed, sparse = (trees.Pipelines(batch, h.TEMPERATURE, own) for own in (None, rule))
    parents = [max(parent, 0) for parent in trees.PARENTS]

    def make() -> tuple[trees.Trees, trees.Trees, specdec_jit.SparseProbs]:
        made = trees.make(batch, sampled=True)
        children, q = specdec_jit.propose(
            *(made.draft, 0),
            sampling=specdec_jit.Sampling(h.TEMPERATURE, seed=made.seed, offset=0),
            children=trees.WIDTH,
            drafting="without_replacement",
        )
        top, drawn = (
            dataclasses.replace(made, draft=None, tokens32=own[:, parents, trees.RANKS].int())
            for own in (made.draft.topk(trees.WIDTH).indices, children)
        )
        return top, drawn, q

    runners: dict[str, h.Runner] = {
        "ours": lambda own: sparse.ours(own[1], draft_probs=own[2]._replace(drawn=None)),
        "ours checked": lambda own: sparse.ours(own[1], draft_probs=own[2]),
        "ours fixed": lambda own: fixed.ours(own[0]),
    }
    return h.Case(h.rotation(make, 4 * batch * trees.V * 2), runners, None, h.tokens_per_step)


def drawing(batch: int, mode: Mode, keep: int = 64) -> h.Case:
    shape = Shape(batch, 1, SIZE)
    pipelines = Pipelines(shape, mode)

    def call(op: Any, c: Chains, **options: Any) -> Any:
        sampling = specdec_jit.Sampling(**pipelines.settings(c))
        return op(c.target[:, 0], sampling=sampling, enable_pdl=True, **options)

    def mean_id(_: str, results: list[torch.Tensor]) -> tuple[str, float]:
        return "mean", torch.cat(results).float().mean().item()

    runners: dict[str, h.Runner] = {
        "ours": lambda c: call(specdec_jit.propose, c, node=0, keep=keep)[0],
        "ours sample": partial(call, specdec_jit.sample),
    }
    inputs = h.rotation(
        partial(chains.make, shape, mode, chains.DRAFTERS["good"]), shape.level_bytes
    )
    return h.Case(inputs, runners, None, mean_id)


def cases() -> h.Cases:
    for name, batch in product(MODES, (1, 32, 128)):
        yield f"sparse chain {name} B={batch}", partial(chain, batch, chains.MODES[name])
    for rule, batch in product(("token", "block"), (1, 8, 64)):
        yield f"sparse tree {rule} B={batch}", partial(tree, batch, rule)
    for name, batch in product(("greedy", *MODES), (1, 32, 128)):
        yield f"propose {name} B={batch}", partial(drawing, batch, chains.MODES[name])
    for batch in (1, 32, 128):
        yield f"propose temp keep=256 B={batch}", partial(drawing, batch, chains.MODES["temp"], 256)
