"""What stop tokens, a grammar mask and log-probabilities add to a call."""

from functools import partial
from itertools import product

import torch

from . import chains
from . import harness as h
from .chain_pipelines import Mode, Pipelines, Shape


def _case(shape: Shape, mode: Mode) -> h.Case:
    """The stops and the mask end nothing early, so every call does the same work."""
    call = Pipelines(shape, mode).ours
    inputs = chains.inputs_for(shape, mode, chains.DRAFTERS["good"])
    words = -(-shape.vocabulary // 32)
    stops = h.ints(shape.batch, 4).fill_(shape.vocabulary - 1)
    masks = {id(c): h.ints(shape.batch, shape.drafts + 1, words).fill_(-1) for c in inputs}
    runners: dict[str, h.Runner] = {
        "ours": call,
        "ours with stops": partial(
            call, stop_tokens=stops, max_tokens=h.full(shape.batch, 99, torch.int32)
        ),
        "ours with a bitmask": lambda c: call(c, token_bitmask=masks[id(c)]),
        "ours with logprobs": partial(call, logprobs=True),
    }
    return h.Case(inputs, runners, None, h.tokens_per_step)


def cases() -> h.Cases:
    for name, batch in product(("greedy", "temp", "top-k+p", "q top-k+p"), (1, 32, 128)):
        shape = Shape(batch, 3, 151936)
        yield f"options {name} B={batch}", partial(_case, shape, chains.MODES[name])
