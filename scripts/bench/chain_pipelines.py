"""Every library's way from the logits of a chain to its accepted length."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import torch

import specdec_jit

from . import harness as h


@dataclass(frozen=True)
class Shape:
    batch: int
    drafts: int = 4
    vocabulary: int = h.VOCABULARY
    dtype: torch.dtype = torch.bfloat16

    @property
    def level_bytes(self) -> int:
        """Those of one row of each request."""
        return self.batch * self.vocabulary * self.dtype.itemsize


@dataclass(frozen=True)
class Mode:
    temperature: float = h.TEMPERATURE
    sampled: bool = False
    """The drafts are sampled and their logits are given. Otherwise they are argmaxes."""
    top_k: int = 0
    top_p: float = 1.0
    rule: str = "token"

    @property
    def filtered(self) -> bool:
        return self.top_k > 0 or self.top_p < 1

    def rows_needed(self, accepted: torch.Tensor, drafts: int) -> float:
        """A request's mean rows up to the first rejection. The block rule looks at all of them."""
        if self.rule == "block":
            return 2 * drafts + 1
        rows = accepted + 1 + self.sampled * (accepted + 1).clamp(max=drafts)
        return rows.float().mean().item()


@dataclass(frozen=True)
class Chains:
    """One batch, in all the forms that the libraries take. Coins are drawn outside the timing."""

    target: torch.Tensor
    draft: Any
    tokens: torch.Tensor
    with_root: torch.Tensor
    with_root32: torch.Tensor
    coins: torch.Tensor
    last_coin: torch.Tensor
    seed: torch.Tensor

    @property
    def rows(self) -> torch.Tensor:
        return self.target.flatten(0, 1)

    @property
    def logits(self) -> list[torch.Tensor]:
        return [self.target] if self.draft is None else [self.target, self.draft]


Edit = Callable[[torch.Tensor, Chains], None]  # changes a float32 copy of the rows in place


class Pipelines:
    def __init__(self, shape: Shape, mode: Mode) -> None:
        batch, nodes = shape.batch, shape.drafts + 1
        self.batch, self.nodes, self.size, self.mode = batch, nodes, shape.vocabulary, mode
        rows = batch * nodes
        self.t, self.t_rows, self.t_draft = (
            h.full(count, mode.temperature) for count in (batch, rows, rows - batch)
        )
        self.k_rows, self.p_rows = h.full(rows, mode.top_k, torch.int32), h.full(rows, mode.top_p)
        self.k_or_all = h.full(rows, mode.top_k or 1 << 30, torch.int32)
        self.index = torch.arange(rows, device=h.DEVICE)
        self.request, self.local = (self.index // nodes).int(), (self.index % nodes).int()
        self.requests = self.index[:batch].int()
        self.starts = (torch.arange(batch + 1, device=h.DEVICE) * nodes).int()
        self.offset, self.counter = (h.full(count, 0, torch.int64) for count in (batch, 1))

    def runners(self) -> dict[str, h.Runner]:
        mode = self.mode
        runners: dict[str, h.Runner] = {"ours": self.ours, "vllm": self.vllm}
        if mode.temperature == 0:
            return runners | {"sglang+tokenspeed": self.argmax_then_compare}
        if mode.rule == "token" and not mode.filtered:
            runners["sglang logits"] = self.sglang_logits
        if not mode.sampled:
            runners |= {"sglang+tokenspeed": self.target_only, "tokenspeed": self.tokenspeed}
            return runners | ({"flashinfer cake": self.cake} if mode.top_k else {})
        runners["sglang probs"] = self.sglang_probs
        return runners | ({"flashinfer": self.flashinfer} if mode.rule == "token" else {})

    def settings(self, c: Chains) -> dict[str, Any]:
        return {
            "temperature": self.t,
            "top_k": self.k_rows[: self.batch] if self.mode.top_k else 0,
            "top_p": self.p_rows[: self.batch] if self.mode.top_p < 1 else 1.0,
            "seed": c.seed,
            "offset": self.offset,
        }

    def ours(self, c: Chains, **options: Any) -> torch.Tensor:
        return specdec_jit.verify_chain(
            c.target,
            c.tokens,
            c.draft,
            **self.settings(c),
            rule=self.mode.rule,
            enable_pdl=True,
            **options,
        ).num_accepted

    def vllm(self, c: Chains, edit: Edit | None = None) -> torch.Tensor:
        logits, mode = c.rows, self.mode
        if mode.temperature or edit:
            logits = logits.to(torch.float32, copy=True)
        if edit:
            edit(logits, c)
        if mode.temperature:
            h.vllm("worker.gpu.sample.gumbel").apply_temperature(logits, self.request, self.t)
        if mode.filtered:
            top_k = self.k_rows if mode.top_k else None
            filters = h.vllm("sample.ops.topk_topp_triton")
            filters.apply_top_k_top_p_triton(logits, top_k, self.p_rows)
        cache = SimpleNamespace(values=c.draft, row_mapping=None) if mode.sampled else None
        return h.vllm("worker.gpu.spec_decode.rejection_sampler_utils").rejection_sample(
            *(logits, cache, c.with_root32.view(-1), self.starts, self.index),
            *(self.requests, self.request, self.local, self.t, c.seed, self.nodes - 1),
            use_block_verification=mode.rule == "block",
        )[1]

    def sglang_probs(self, c: Chains) -> torch.Tensor:
        out = self._outputs()
        q = h.sglang("sampling.softmax_jit").softmax(c.draft.flatten(0, 1), self.t_draft)
        h.sglang("speculative.reject_sampling").chain_speculative_sampling_triton(
            *(*out, c.with_root, self.index.view(-1, self.nodes), None, None, c.coins, c.last_coin),
            *(self._target_probs(c), q.view_as(c.draft), 1.0, 1.0, True),
            block_verification=self.mode.rule == "block",
        )
        return out[2]

    def sglang_logits(self, c: Chains) -> torch.Tensor:
        return h.sglang("speculative.dspark.blockwise_rejection").blockwise_rejection_triton(
            candidates=c.with_root,
            target_logits=c.rows,
            draft_logits=c.draft,
            target_temperatures=self.t,
            draft_temperatures=self.t,
            noise=SimpleNamespace(key=1 << 40, counter=self.counter),
        )[0]

    def flashinfer(self, c: Chains) -> torch.Tensor:
        peer = h.flashinfer()
        p = peer.softmax(c.rows, self.t_rows)
        p = peer.top_k_renorm_probs(p, self.k_rows) if self.mode.top_k else p
        p = peer.top_p_renorm_probs(p, self.p_rows) if self.mode.top_p < 1 else p
        q = peer.softmax(c.draft.flatten(0, 1), self.t_draft).view_as(c.draft)
        return peer.chain_speculative_sampling(
            q, c.tokens, p.view_as(c.target), seed=c.seed[:1], offset=self.offset[:1]
        )[2]

    def target_only(self, c: Chains) -> torch.Tensor:
        out = self._outputs()
        h.tokenspeed("thirdparty.cuda.sampling_chain").chain_speculative_sampling_target_only(
            *(*out, c.with_root32, c.coins, c.last_coin, self._target_probs(c)),
            use_draft_prob=False,
            reject_draft_prob_threshold=2.0,
        )
        return out[2]

    def argmax_then_compare(self, c: Chains) -> torch.Tensor:
        out = self._outputs()
        best = h.sglang("sampling.argmax_jit").argmax(c.rows, index_dtype=torch.int64)
        h.tokenspeed("thirdparty.cuda.sampling_chain").verify_chain_greedy(
            *out, c.with_root32, best.view(-1, self.nodes), self.batch, self.nodes
        )
        return out[2]

    def tokenspeed(self, c: Chains) -> torch.Tensor:
        """Draws one token per row from the logits, then compares ids."""
        picks, out = self._tokenspeed_picks(c), self._outputs()
        _triton("verify").verify_chain_target_sampled(*out, c.with_root32, picks)
        return out[2]

    def cake(self, c: Chains) -> torch.Tensor:
        """The same with FlashInfer's fastest top-k sampler, which takes probabilities."""
        probs, out = h.sglang("sampling.softmax_jit").softmax(c.rows, self.t_rows), self._outputs()
        picks = h.flashinfer("cake_sampling").top_k_top_p_sampling_from_probs(
            probs, self.k_rows, self.p_rows, top_k_max=self.mode.top_k
        )
        _triton("verify").verify_chain_target_sampled(*out, c.with_root32, picks)
        return out[2]

    def _tokenspeed_picks(self, c: Chains) -> torch.Tensor:
        rows, tiles = self.batch * self.nodes, -(-self.size // 1024)

        def i32(*shape: int) -> torch.Tensor:
            return h.ints(rows, *shape)

        def f32(*shape: int) -> torch.Tensor:
            return torch.empty(rows, *shape, device=h.DEVICE)

        head, noise = (c.rows, self.requests, self.t), (c.seed, self.offset)
        if self.mode.top_k and rows >= 128:
            programs = min(rows, 132)
            return _triton("topk_topp").gumbel_sample_top_k_top_p_qrita_from_pools(
                *(
                    *head,
                    self.k_rows,
                    self.p_rows,
                    *noise,
                    f32(self.size)[:programs],
                    self._table,
                    i32(),
                ),
                num_tokens_per_req=self.nodes,
                num_programs=programs,
            )
        if self.mode.top_k:
            return _triton("topk_topp").gumbel_sample_top_k_top_p_from_pools(
                *(*head, self.k_rows, self.p_rows, *noise),
                *(i32(tiles * 128), f32(tiles * 128), i32()),
                block_size=1024,
                top_k_pad=64,
                num_tokens_per_req=self.nodes,
            )
        if self.mode.filtered:
            return _triton("topp").gumbel_sample_top_p_parallel_from_pools(
                *(*head, self.p_rows, *noise, f32(tiles), f32(tiles), i32(tiles), f32(tiles, 4)),
                *(f32(tiles, 4), i32(tiles, 4), f32(), f32(), i32(), f32(4), i32(4), i32(), i32()),
                block_size=1024,
                num_attempts=4,
                num_tokens_per_req=self.nodes,
            )
        return _triton("gumbel").gumbel_sample_from_pools(
            *head, *noise, i32(tiles), f32(tiles), i32(), num_tokens_per_req=self.nodes
        )

    @cached_property
    def _table(self) -> torch.Tensor:
        return torch.tensor(_triton("topk_topp")._QRITA_PERCENTILE_TO_STD_TABLE, device=h.DEVICE)

    def _target_probs(self, c: Chains) -> torch.Tensor:
        """Uses the fastest parts that any peer has: SGLang's softmax, TokenSpeed's filter."""
        probs = h.sglang("sampling.softmax_jit").softmax(c.rows, self.t_rows)
        if self.mode.filtered:
            renorm = h.tokenspeed("thirdparty.cuda.fused_topk_topp").fused_topk_topp_renorm
            probs = renorm(probs, self.k_or_all, self.p_rows)
        return probs.view_as(c.target)

    def _outputs(self) -> list[torch.Tensor]:
        return [h.ints(self.batch * self.nodes), h.ints(self.batch, self.nodes), h.ints(self.batch)]


def _triton(name: str) -> Any:
    return h.tokenspeed(f"ops.sampling.triton.{name}")
