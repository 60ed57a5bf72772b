"""The tree cases: 32 nodes, in the shape of an EAGLE tree."""

from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch

import specdec_jit

from . import harness as h

# fmt: off
PARENTS = [-1, 0, 0, 0, 0, 1, 1, 1, 2, 2, 3, 4, 5, 5, 5, 6, 6, 7, 8, 9,
           12, 12, 13, 14, 15, 18, 20, 20, 22, 26, 26, 29]
# fmt: on
N, V, WIDTH, LONGEST_PATH = len(PARENTS), h.VOCABULARY, 4, 7
CHILDREN = [[n for n in range(N) if PARENTS[n] == node] for node in range(N)]
RANKS = [PARENTS[:n].count(parent) for n, parent in enumerate(PARENTS)]  # among the siblings


@dataclass(frozen=True)
class Trees:
    target: torch.Tensor
    draft: Any
    tokens: torch.Tensor
    tokens32: torch.Tensor
    coins: torch.Tensor
    last_coin: torch.Tensor
    seed: torch.Tensor


def make(batch: int, sampled: bool) -> Trees:
    """Children are the draft's top tokens or, if sampled, drawn without replacement."""
    target = h.model_like_logits(batch * N, V).view(batch, N, V)
    scores = draft = target + torch.randn_like(target)
    if sampled:
        draft = draft.bfloat16()
        scores = draft.float() / h.TEMPERATURE - torch.empty_like(target).exponential_().log()
    tokens = scores.topk(WIDTH).indices[:, [max(p, 0) for p in PARENTS], RANKS].contiguous()
    return Trees(
        *(target.bfloat16(), draft if sampled else None, tokens, tokens.int()),
        *(torch.rand(batch, N, device=h.DEVICE), torch.rand(batch, device=h.DEVICE)),
        seed=torch.randint(1 << 62, (batch,), device=h.DEVICE),
    )


class Pipelines:
    def __init__(self, batch: int, temperature: float, rule: str | None) -> None:
        def table(rows: Any) -> torch.Tensor:
            return torch.tensor(rows, device=h.DEVICE)

        self.batch, self.temperature, self.rule = batch, temperature, rule
        self.parents = table([PARENTS] * batch).int()
        self.children = table([row + [-1] * (WIDTH - len(row)) for row in CHILDREN])
        siblings = [n + 1 if PARENTS[n + 1 : n + 2] == [p] else -1 for n, p in enumerate(PARENTS)]
        rows = torch.arange(batch * N, device=h.DEVICE).view(batch, N)
        self.links = rows, self.children[:, 0].repeat(batch, 1), table([siblings] * batch)
        self.t, self.t_rows = h.full(batch, temperature), h.full(batch * N, h.TEMPERATURE)
        self.offset = h.full(batch, 0, torch.int64)
        self.requests = torch.arange(batch, device=h.DEVICE).int()

    def ours(self, t: Trees, **options: Any) -> torch.Tensor:
        return specdec_jit.verify_tree(
            *(t.target, t.tokens32, self.parents, t.draft),
            drafting=self.rule and "without_replacement",
            rule=self.rule or "token",
            temperature=self.t,
            seed=t.seed,
            offset=self.offset,
            enable_pdl=True,
            **options,
        ).num_accepted

    def sglang(self, t: Trees) -> torch.Tensor:
        out = h.ints(self.batch * N), h.ints(self.batch, LONGEST_PATH), h.ints(self.batch)
        rows = t.target.view(-1, V)
        if self.temperature == 0:
            best = h.sglang("sampling.argmax_jit").argmax(rows, index_dtype=torch.int64)
            h.sglang("speculative.tree").verify_tree_greedy(
                *out, t.tokens, *self.links, best.view(-1, N)
            )
        else:
            p = h.sglang("sampling.softmax_jit").softmax(rows, self.t_rows).view(-1, N, V)
            h.sglang("speculative.sampling").tree_speculative_sampling_target_only(
                *out, t.tokens, *self.links, t.coins, t.last_coin, p, torch.zeros_like(p)
            )
        return out[2]

    def tokenspeed(self, t: Trees) -> torch.Tensor:
        """Draws one token per row from the logits, then follows the ids down the tree."""
        rows, tiles, emitted = self.batch * N, -(-V // 1024), h.ints(self.batch)
        picks = h.tokenspeed("ops.sampling.triton.gumbel").gumbel_sample_from_pools(
            *(t.target.view(-1, V), self.requests, self.t, t.seed, self.offset),
            *(h.ints(rows, tiles), torch.empty(rows, tiles, device=h.DEVICE), h.ints(rows)),
            num_tokens_per_req=N,
        )
        h.tokenspeed("ops.sampling.triton.tree_verify").verify_tree(
            h.ints(rows), emitted, h.ints(self.batch, N), t.tokens32, self.parents, picks
        )
        return emitted

    def plain_torch(self, t: Trees) -> torch.Tensor:
        """The token rule for all requests at once, a level at a time, with no wait for the host."""
        requests = torch.arange(self.batch, device=h.DEVICE)
        node = depth = torch.zeros_like(requests)
        done = node > 0
        last = node
        for _ in range(LONGEST_PATH):
            p, q = (
                (x[requests, node].float() / h.TEMPERATURE).softmax(-1) for x in (t.target, t.draft)
            )
            chosen = torch.full_like(node, -1)
            for child in self.children[node].T:
                token = t.tokens[requests, child][:, None]
                tried = (child >= 0) & (chosen < 0)
                passes = (
                    t.coins[requests, child] * q.gather(1, token)[:, 0] < p.gather(1, token)[:, 0]
                )
                chosen = child.where(tried & passes, chosen)
                p = torch.nn.functional.normalize((p - q).clamp(min=0), 1).where(tried[:, None], p)
                q = torch.nn.functional.normalize(q.scatter(1, token, 0), 1)
            last = last.where(done, (p / torch.empty_like(p).exponential_()).argmax(-1))
            done = done | (chosen < 0)
            node, depth = node.where(done, chosen), depth + ~done
        return depth


def _case(batch: int, temperature: float, rule: str | None) -> h.Case:
    level_bytes = batch * V * 2
    pipelines = Pipelines(batch, temperature, rule)
    runners: dict[str, h.Runner] = {"ours": pipelines.ours}
    runners |= {"torch": pipelines.plain_torch} if rule else {"sglang": pipelines.sglang}
    if temperature and not rule:
        runners["tokenspeed tree"] = pipelines.tokenspeed

    def needed_bytes(accepted: torch.Tensor) -> float:
        """The rows of the accepted path, of which the last may have no row of q."""
        return (accepted * (2 if rule else 1) + 1).float().mean().item() * level_bytes

    inputs = h.rotation(partial(make, batch, bool(rule)), 4 * level_bytes * (2 if rule else 1))
    return h.Case(inputs, runners, needed_bytes, h.tokens_per_step, [inputs[0].target])


def cases() -> h.Cases:
    modes = {
        "greedy": (0.0, None),
        "temp": (h.TEMPERATURE, None),
        "q token": (h.TEMPERATURE, "token"),
        "q block": (h.TEMPERATURE, "block"),
    }
    for (name, mode), batch in product(modes.items(), (1, 8, 64)):
        yield f"tree {name} B={batch}", partial(_case, batch, *mode)
