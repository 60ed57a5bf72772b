"""Random calls of the ops that read logits: every shape, layout, setting and kind of bad value."""

import math
import random
from dataclasses import dataclass
from functools import cached_property

import torch
from torch.overrides import TorchFunctionMode

import specdec_jit
from edits import on_a_copy, random_edits
from helpers import (
    CONVENTIONS,
    DRAFTINGS,
    DTYPES,
    INF,
    NAN,
    as_lists,
    bound,
    chains,
    misaligned,
    pack,
    random_parents,
    trees,
)

WILD_IDS = [-2, -7, 2**22, 2**31 - 1, -(2**31)]


@dataclass
class Configuration:
    """`arguments` are plain CPU tensors in batch order, from which `call` may depart."""

    op: str
    arguments: dict
    tainted: torch.Tensor  # the requests that were given a bad value
    lengths: torch.Tensor | None  # if the rows are to be packed
    seed: int

    @cached_property
    def unedited(self):
        """The arguments of an equal call that has no edits."""
        return on_a_copy(self.arguments) if "prompts" in self.arguments else self.arguments

    def call(self, device, scramble, ops=specdec_jit, **changes):
        """With `scramble`, every tensor takes a random one of the forms that mean the same."""
        rng, arguments = random.Random(self.seed), self.arguments | changes
        if self.lengths is not None:
            arguments = packed(arguments, self.lengths)
        if scramble and self.op not in ("softmax", "draw_children") and rng.random() < 0.25:
            arguments = by_slot(arguments, len(self.tainted), rng)
        for name, value in arguments.items():
            if isinstance(value, torch.Tensor):
                moved = value.to(device)
                arguments[name] = reformed(name, moved, rng) if scramble else moved
        if arguments.keys() & {"convention", "prompts", "draft_ids"}:
            arguments = bound(arguments)
        return getattr(ops, self.op)(**arguments, enable_pdl=rng.random() < 0.5)


def configuration(seed):
    rng = random.Random(f"configuration {seed}")
    torch.manual_seed(seed)
    op = rng.choices(
        ["verify_chain", "verify_tree", "sample", "softmax", "draw_children"], [8, 7, 2, 2, 1]
    )[0]
    size = round(math.exp(rng.uniform(0, math.log(rng.choice([3000, 40000, 300000])))))
    size = rng.choice([size, size, -(-size // 8) * 8, -(-size // 1024) * 1024 + rng.randint(-1, 1)])
    room = max(4, min(600, 600000 // size))
    nodes = min(size, round(math.exp(rng.uniform(0, math.log(min(room, 70))))))
    batch = rng.randint(1, min(room // nodes, rng.choice([3, 12, 200])))
    dtype, sampled = rng.choice(DTYPES), rng.random() < 0.5
    keep = (
        rng.choice([6, 64, 256]) if sampled and op.startswith("verify") and seed % 9 < 4 else None
    )

    if op == "verify_tree":
        drafting = rng.choice(DRAFTINGS) if sampled else None
        made = trees(batch, random_parents(nodes), size, dtype, drafting, keep)
        made["parents"] = made["parents"].clone()
    else:
        made = chains(batch, nodes - 1, size, dtype, sampled and op == "verify_chain", keep)
    if keep:
        made = as_lists(made, keep)
    target = reshaped(made["target_logits"], rng)
    tainted = torch.rand(batch) < rng.choice([0, 0, 0.3])
    made |= {"target_logits": target, "temperature": setting(rng, batch, [0, 0.3, 1, 1, 2, 6])}
    if op.startswith("verify"):
        made |= drafter(made, rng) | extras(batch, target.shape, rng) | endings(batch, target, rng)
    if op == "sample":
        made |= extras(batch, (batch, size), rng)
    for request in tainted.nonzero().flatten().tolist():
        spoil(made, request, rng)

    if op not in ("softmax", "draw_children") and seed % 5 > 1:
        made["convention"] = [*CONVENTIONS, "vllm"][1 + seed % 3]

    if op not in ("softmax", "draw_children") and seed % 7 == 0:
        made |= random_edits(target, ~tainted, rng.choice([0, 5, 300]), rng.choice([0, 3, 70]))

    lengths = None
    if op.startswith("verify"):
        if seed % 11 < 2:
            of = ["raw", "scaled", "sampled"][seed % 3]
            made["logprobs"] = specdec_jit.Logprobs(seed % 65, of, entropy=seed % 4 < 2)
        if rng.random() < 0.2:
            lengths = torch.randint(1, nodes + 1, (batch,))
        return Configuration(op, made, tainted, lengths, seed)
    del made["target_logits"], made["draft_tokens"], made["draft_logits"]
    if op == "softmax":
        made = {"temperature": made["temperature"], "out_dtype": rng.choice(DTYPES)}
    if op == "draw_children":
        made |= {"draft_logits": target, "nodes": torch.arange(nodes), "count": rng.randint(1, 5)}
        made["drafting"] = rng.choice([None, *DRAFTINGS])
    else:
        made["logits"] = target[:, 0].clone()
    return Configuration(op, made, tainted, lengths, seed)


def reshaped(logits, rng):
    """As they are, or tied, shifted, flat, or half masked."""
    masked = logits.masked_fill(
        (torch.rand(logits.shape) < 0.5) & (logits < logits.amax(-1, True)), -INF
    )
    return rng.choice([logits, logits, logits.round(), logits - 300, logits / 16, masked]).clone()


def setting(rng, batch, values):
    """One of the values for all requests, or one for each. None is exactly at a round mass."""
    values = [v * 0.9973 if isinstance(v, float) and v < 1 else v for v in values]
    if rng.random() < 0.4:
        return rng.choice(values)
    return torch.tensor(values)[torch.randint(len(values), (batch,))]


def drafter(made, rng):
    """The drafts were drawn at temperature 1, if at all."""
    logits = made["draft_logits"]
    if logits is None and "draft_ids" not in made:
        return {"rule": rng.choice(["token", "token", "block", "typical"])}
    rule = {"rule": rng.choice(["token", "block"])}
    if logits is None:
        return rule
    if rng.random() < 0.2:
        return rule | {"draft_logits": None, "draft_probs": logits.float().softmax(-1)}
    return rule | {"draft_logits": rng.choice([logits, logits.float()]), "draft_temperature": 1.0}


def extras(batch, shape, rng):
    choices = {"top_k": [0, 1, 3, 50, 700], "top_p": [1.0, 0.9, 0.9, 0.4], "min_p": [0.0, 0.05]}
    share = rng.choice([0, 0.6])
    made = {k: setting(rng, batch, v) for k, v in choices.items() if rng.random() < share}
    if rng.random() < share / 3:
        made["token_bitmask"] = pack(torch.rand(shape) < rng.choice([0.9, 0.3]))
    return made


def endings(batch, target, rng):
    choices = {
        "logprobs": True,
        "max_tokens": setting(rng, batch, [0, 1, 2, 3, 99]),
        "stop_tokens": target[:, :3].argmax(-1),
    }
    return {name: value for name, value in choices.items() if rng.random() < 0.12}


def spoil(made, request, rng):
    names = ["target_logits", "draft_logits", "draft_probs", "draft_tokens", "tokens", "parents"]
    names += ["draft_ids", "temperature", "top_p"]
    given = [n for n in names if torch.is_tensor(made.get(n))]
    name = rng.choice([n for n in given if made[n].numel()])
    own = made[name][request : request + 1]
    if own.dim() == 3:
        row = own[0, rng.randrange(min(own.shape[1], 3))]
        row[rng.choice([slice(None), rng.randrange(len(row))])] = rng.choice(
            [0, *WILD_IDS] if name == "draft_ids" else [NAN, INF, -INF]
        )
    elif own.dim() == 2:
        own[0, rng.randrange(own.shape[1])] = rng.choice([-1, own.shape[1], *WILD_IDS])
    else:
        own[0] = rng.choice([NAN, INF, -1])


def packed(arguments, lengths):
    kept = torch.arange(arguments["target_logits"].shape[1]) < lengths[:, None]
    rows = {k: arguments[k][kept] for k in ("target_logits", "token_bitmask") if k in arguments}
    return arguments | rows | {"cu_rows": torch.nn.functional.pad(lengths.cumsum(0), (1, 0))}


def by_slot(arguments, batch, rng):
    slots = torch.tensor(rng.sample(range(batch + 2), batch))
    owners = torch.zeros(batch + 2, dtype=torch.long).index_copy(0, slots, torch.arange(batch))
    in_order = [
        "logits",
        "target_logits",
        "draft_tokens",
        "tokens",
        "parents",
        "token_bitmask",
        "cu_rows",
    ]
    moved = {k: v[owners] for k, v in arguments.items() if torch.is_tensor(v) and k not in in_order}
    return arguments | moved | {"slots": slots}


def reformed(name, tensor, rng):
    fill = NAN if tensor.is_floating_point() else rng.choice(WILD_IDS)
    if name.endswith(("logits", "probs")):
        forms = [(0, 0), (0, 0), (0, 8), (0, 3), (1, 0), (2, 1), (5, 3), "strided", "transposed"]
    elif name == "token_bitmask":
        forms = [(0, 0), (1, 2)]
    else:
        forms = [(0, 0), "strided", "transposed"]
        if tensor.is_floating_point():
            tensor = tensor.to(rng.choice([torch.float32, torch.float64]))
        elif name not in ("seed", "offset"):
            tensor = tensor.to(rng.choice([torch.int32, torch.int64]))
    form = rng.choice(forms)
    if form == "strided":
        return torch.stack([tensor, torch.full_like(tensor, fill)], -1)[..., 0]
    if form == "transposed":
        return tensor.transpose(0, -1).contiguous().transpose(0, -1)
    return misaligned(tensor, *form, fill)


class Guards(TorchFunctionMode):
    """Puts each tensor that a call allocates, already filled, between guard bytes."""

    BYTE, MARGIN = 0xA5, 4096

    def __init__(self, seed):
        super().__init__()
        self.rng, self.margins = random.Random(seed), []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function not in (torch.Tensor.new_empty, torch.empty_like, torch.empty):
            return result
        start = self.MARGIN + self.rng.choice([0, 0, 1, 2]) * result.itemsize
        end = start + result.nbytes
        memory = torch.full(
            (end + self.MARGIN,), self.BYTE, dtype=torch.uint8, device=result.device
        )
        self.margins += [memory[:start], memory[end:]]
        return memory[start:end].view(result.dtype).view(result.shape)

    def are_intact(self):
        return bool((torch.cat(self.margins) == self.BYTE).all())
