"""Inputs and checks that several test files use."""

import contextlib
import dataclasses
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import scipy.stats
import torch

from specdec_jit import Sampling, SparseProbs, TokenHistory, verify_chain
from specdec_jit._jit import cache, settings
from specdec_jit._launch import libraries
from specdec_jit._launch.modules import VARIANTS

ROOT = Path(__file__).resolve().parents[2]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
INF, NAN = float("inf"), float("nan")
P = [0.5, 0.3, 0.15, 0.05]
Q = [0.1, 0.2, 0.3, 0.4]
TRIALS = 200_000
CONVENTIONS = ["transformers", "vllm", "sglang"]
DRAFTINGS = ["with_replacement", "without_replacement", "mixed"]


def repeated(probabilities, *shape):
    """Logits of `shape` whose rows all have this distribution."""
    return torch.tensor(probabilities).log().expand(*shape, len(probabilities))


def follows(outcomes, law):
    """A chi-squared test at the 1e-4 level. An impossible outcome fails it at once."""
    law = torch.as_tensor(law, dtype=torch.float64).flatten().cpu()
    counts = outcomes.flatten().long().bincount(minlength=len(law)).double().cpu()
    if len(counts) > len(law) or counts[law == 0].any():
        return False
    expected = law / law.sum() * counts.sum()
    rare = expected < 5
    seen, wanted = ([*x[~rare].tolist(), x[rare].sum().item()] for x in (counts, expected))
    cells = [(s - w) ** 2 / w for s, w in zip(seen, wanted, strict=True) if w > 0]
    return len(cells) == 1 or scipy.stats.chi2.sf(sum(cells), len(cells) - 1) > 1e-4


def draw(law):
    """One token per row, from torch's sampler."""
    return torch.multinomial(law.reshape(-1, law.shape[-1]), 1).view(law.shape[:-1])


def chains(batch, drafts, size, dtype=torch.float32, sampled=True, keep=None):
    """Arguments of `verify_chain` for which about half the drafts stand.

    With `keep`, the drafter has only that many possible tokens, and `as_lists` can list them.
    """
    target = torch.randn(batch, drafts + 1, size) * 2
    target.scatter_(
        2,
        torch.randint(size, (batch, drafts + 1, 4)),
        12 + torch.randn_like(target[..., :1]) * torch.randn(batch, drafts + 1, 4),
    )
    draft = (target[:, :drafts] + torch.randn(batch, drafts, size)).to(dtype)
    if keep:
        values, ids = draft.topk(min(keep, size))
        draft = torch.full_like(draft, -INF).scatter(2, ids, values)
    return {
        "target_logits": target.to(dtype),
        "draft_tokens": draw(draft.float().softmax(-1)) if sampled else draft.argmax(-1),
        "draft_logits": draft if sampled else None,
        "seed": torch.randint(2**62, (batch,)),
        "offset": torch.randint(2**40, (batch,)),
    }


def made_up_head(size, width, rows, dtype=torch.float32):
    """A weight, a bias and hidden states. As in trained ones, a few columns stand out."""
    weight = (torch.randn(size, width) + torch.randn(width)) / width**0.5
    states = torch.randn(rows, width) + 3 * weight[torch.randint(size, (rows,))]
    weight[:, ::50] /= 20
    states[:, ::50] = states[:, ::50] * 5 + 30
    return weight.to(dtype), torch.randn(size).to(dtype) / 2, states.to(dtype)


def as_lists(arguments, length):
    """The same q as "draft_probs" and "draft_ids", in any order and with gaps anywhere."""
    logits = arguments["draft_logits"]
    values, ids = logits.float().topk(min(length, logits.shape[-1]))
    lists = (values.softmax(-1), NAN), (ids.where(values > -INF, -1), -1)
    order = torch.randperm(length)
    probs, ids = (
        torch.nn.functional.pad(x, (0, length - x.shape[-1]), value=gap)[..., order]
        for x, gap in lists
    )
    return arguments | {"draft_logits": None, "draft_probs": probs, "draft_ids": ids}


def setting_of(arguments, request, name, default):
    value = arguments.get(name, default)
    return value[request].item() if torch.is_tensor(value) else value


def masked(logits, bitmask):
    allowed = (bitmask[..., None] >> torch.arange(32) & 1).flatten(-2)[..., : logits.shape[-1]]
    return logits.masked_fill(allowed == 0, -INF)


def history_of(prompts, outputs, size):
    history = TokenHistory(len(prompts), size, getattr(prompts, "device", None))
    for slot, texts in enumerate(zip(prompts, outputs, strict=True)):
        history.start(slot, *texts)
    return history


def bound(arguments):
    """The same arguments, with the settings among them in a `Sampling`.

    Rows of "prompts" and "outputs" become its history, and "draft_ids" makes q a `SparseProbs`.
    """
    if "draft_ids" in arguments:
        arguments = dict(arguments)
        arguments["draft_probs"] = SparseProbs(arguments.pop("draft_ids"), arguments["draft_probs"])
    if "prompts" in arguments:
        arguments = dict(arguments)
        rows = next(
            arguments[k] for k in ("target_logits", "logits", "draft_logits") if k in arguments
        )
        size = rows.shape[-1]
        arguments["history"] = history_of(arguments.pop("prompts"), arguments.pop("outputs"), size)
    names = {field.name for field in dataclasses.fields(Sampling)}
    rest = {name: value for name, value in arguments.items() if name not in names}
    return rest | {"sampling": Sampling(**{name: arguments[name] for name in names & {*arguments}})}


def is_kept(row, tokens, **settings):
    """A draft with almost no probability under q is accepted if and only if p has any for it."""
    q = torch.ones(len(row) + 1)
    q[-1] = 1e30
    target, q = row.expand(len(tokens), 2, -1), q.expand(len(tokens), 1, -1)
    result = verify_chain(
        target, tokens[:, None], draft_probs=q, sampling=Sampling(seed=0, offset=0, **settings)
    )
    assert not result.status.any()
    return result.num_accepted.bool()


def each_tensor(arguments, change):
    return {k: change(v) if isinstance(v, torch.Tensor) else v for k, v in arguments.items()}


def fields(result):
    values = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    return {name: value.tolist() for name, value in values.items() if value is not None}


def misaligned(tensor, shift=1, padding=2, fill=NAN):
    """An equal tensor whose rows start at odd addresses, between poisoned padding."""
    size = tensor.shape[-1]
    wider = tensor.new_full((*tensor.shape[:-1], shift + size + padding), fill)
    return wider[..., shift : shift + size].copy_(tensor)


@contextlib.contextmanager
def schedule(blocks=0, warps=0, teams=0, polls=0, device="cuda"):
    """The CPU heeds only `teams`, and opens that many nodes before it walks."""
    modules = [libraries.library(name, torch.device(device)).exports for name in libraries.MODULES]
    for module in modules:
        module.force_schedule(blocks, warps, teams, polls)
    try:
        yield
    finally:
        for module in modules:
            module.force_schedule(0, 0, 0, 0)


def unload_kernels():
    libraries._library_for.cache_clear()
    libraries.ready_exports.clear()


@contextlib.contextmanager
def only_general_kernels():
    """Loads the GPU's modules anew, from a folder that has no tuned kernels."""
    for name in libraries.MODULES:
        libraries.library(name, torch.device("cuda")).finish_loading()
    generals = {cubin.name for family in VARIANTS.values() for cubin in family.generals()}
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        for entry in cache.Cache(settings.cache_dir()).entries():
            if entry.module in libraries.MODULES or entry.module in generals:
                shutil.copy(entry.path, folder)
        patch.setenv(settings.CACHE_DIR, folder)
        patch.setenv(settings.NO_COMPILE, "1")
        unload_kernels()
        try:
            yield
        finally:
            unload_kernels()


def capture(call, stream=None):
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph, stream=stream):
        result = call()
    graph.instantiate()
    return graph, result


def environment(**changes):
    """For a child process that imports this checkout. A value of None removes a variable."""
    folders = [ROOT / folder for folder in (".", "scripts", "tests", "tests/support")]
    path = os.pathsep.join(map(str, [*folders, os.environ.get("PYTHONPATH", "")]))
    merged = {**os.environ, "PYTHONPATH": path.rstrip(os.pathsep), **changes}
    return {name: str(value) for name, value in merged.items() if value is not None}


def run_python(*arguments, cwd=None, **changes):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment(**changes),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=1500,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def pack(allowed):
    """The bitmask that allows the tokens marked True."""
    bits = torch.nn.functional.pad(allowed, (0, -allowed.shape[-1] % 32)).unflatten(-1, (-1, 32))
    return (bits.long() << torch.arange(32, device=allowed.device)).sum(-1).int()


def mixed_filters(batch):
    """Per-request settings that go through every combination of filters."""
    choices = {
        "temperature": [0.8, 1.0, 0.0, 2.5, 1.3],
        "top_k": [0, 50, 3, -1, 2000, 1, 0],
        "top_p": [0.9, 1.0, 0.5],
        "min_p": [0.0, 0.0, 0.0, 0.02],
    }
    return {name: torch.tensor(v)[torch.arange(batch) % len(v)] for name, v in choices.items()}


def random_parents(size):
    """Bushy in places and deep in others. Siblings need not be adjacent."""
    return torch.tensor([-1, *(max(0, n - 1 - int(torch.randint(6, ()))) for n in range(1, size))])


def draw_siblings(logits, count, drafting):
    """`count` children for each row, by torch's random numbers, in the order to verify them."""
    if drafting == "with_replacement":
        return torch.stack([draw(logits.float().softmax(-1)) for _ in range(count)], -1)
    if drafting is None:
        return logits.topk(count).indices
    scores = (
        logits.clamp(min=-1e4) - torch.empty_like(logits, dtype=torch.float32).exponential_().log()
    )
    if drafting == "without_replacement":
        return scores.topk(count).indices
    fixed = logits.topk(count - 1).indices
    return torch.cat([scores.scatter(-1, fixed, -INF).argmax(-1, keepdim=True), fixed], -1)


def trees(batch, parents, size, dtype=torch.float32, drafting=None, keep=None):
    """Arguments of `verify_tree`."""
    arguments = chains(batch, len(parents), size, dtype, keep=keep)
    draft, tokens = arguments["draft_logits"], arguments.pop("draft_tokens")
    for node in parents[1:].unique():
        children = (parents == node).nonzero().flatten()
        tokens[:, children] = draw_siblings(draft[:, node], len(children), drafting)
    return arguments | {
        "target_logits": arguments["target_logits"][:, :-1],
        "tokens": tokens,
        "parents": parents.expand(batch, -1),
        "draft_logits": draft if drafting else None,
        "drafting": drafting,
    }


def paths_of(parents, width):
    """TensorRT-LLM's form of a tree: a row for each leaf, shuffled among unused rows."""
    parents = parents.tolist()
    rows = torch.full((len(parents), width), -1, dtype=torch.int32)
    for node in set(range(len(parents))) - set(parents):
        path = [node]
        while path[0]:
            path.insert(0, parents[path[0]])
        rows[node, : len(path)] = torch.tensor(path)
    return rows[torch.randperm(len(rows))]


def links_of(parents):
    """SGLang's form: each node's first child and next sibling."""
    parents = parents.tolist()

    def after(node, parent):
        return next((n for n in range(node + 1, len(parents)) if parents[n] == parent), -1)

    return torch.tensor([[after(n, n), after(n, p)] for n, p in enumerate(parents)]).T
