"""Where SGLang takes the argmax of its drafter's logits, and the settings of its request slots."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pkgutil import resolve_name
from typing import Any, NamedTuple, Protocol
from unittest import mock

import torch
from torch import Tensor

from ...._ops.drafter_heads import Heads
from ...._types.logits import SparseLogits
from ...core import guard
from ...core.engine import Unsupported
from . import names
from .heads import DraftProcessors


class DraftRequest(NamedTuple):
    """One call of the drafter."""

    rows: Tensor | SparseLogits  # [B, V], or [B, M, V] for a block
    node: int
    slots: Tensor
    lengths: Tensor  # of the texts, up to the step's root
    earlier_drafts: Tensor | None = None
    positions: Tensor | None = None  # that are to be advanced


class Admitted(NamedTuple):
    """A request's slot and settings. A `top_k` of 1 stands for greedy."""

    slot: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    penalty_index: int  # in the tables of the penalties, or -1
    seed: int  # that of deterministic inference


class Drawer(Protocol):
    """`slots` are on the host here."""

    def prepare(self) -> None:
        """Comes before each draw, or each replay of a graph that holds one."""

    def draw(self, request: DraftRequest) -> Tensor:
        """Return the drafts, by the drafter's own ids."""

    def begin_step(self, slots: list[int]) -> None:
        """Says that it has drawn the first drafts of these slots' next step."""

    def end_step(self, slots: list[int], on_device: Tensor, lengths: Tensor) -> None:
        """Says that it has drawn all their other drafts, and that they are verified next."""


class Pool:
    """The state that SGLang keeps for each request slot."""

    def __init__(self, scheduler: Any) -> None:
        worker = scheduler.tp_worker
        self._pool = pool = worker.model_runner.sampling_params_pool
        self.slots, self.device = pool.table.values.shape[1], pool.table.values.device
        self._seed_of = guard.by_name(resolve_name(names.SEED_OF), "req deterministic")
        guard.expect_first(pool.write, "reqs")
        # The same on all ranks that serve the same requests, and on no others.
        replica = resolve_name("sglang.srt.runtime_context:get_parallel")().dp_rank
        self.entropy: tuple[int, int] = worker.random_seed % 2**64, replica or 0

    def penalty_tables(self) -> tuple[Tensor, Tensor] | None:
        """The counts and the numbers, as in `PenaltyTables`."""
        tables = self._pool.penalty_state_pool.live_tables()
        return None if tables is None else (tables.counts, tables.params)

    def watch_admissions(self, admit: Callable[[list[Admitted]], None]) -> None:
        def write(stock: Any, reqs: Any, *args: Any, **keywords: Any) -> None:
            stock(reqs, *args, **keywords)
            admit(list(map(self._read, reqs)))

        _around(self._pool, "write", write)

    def _read(self, request: Any) -> Admitted:
        own, index = request.sampling_params, request.penalty_index
        return Admitted(
            *(
                request.kv.req_pool_idx,
                own.temperature,
                min(own.top_k, 2**30),
                own.top_p,
                own.min_p,
            ),
            *(-1 if index is None else index, self._seed_of(request, True)),
        )


def _around(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    setattr(owner, name, functools.partial(hook, getattr(owner, name)))


@contextmanager
def _results_of(owner: Any, name: str) -> Iterator[list[Any]]:
    """Collect what a method returns. `mock.patch` would take too long for each step."""
    results: list[Any] = []
    if owner is None:
        yield results
        return
    was_own, method = name in vars(owner), getattr(owner, name)

    def noting(*args: Any, **keywords: Any) -> Any:
        results.append(method(*args, **keywords))
        return results[-1]

    setattr(owner, name, noting)
    try:
        yield results
    finally:
        setattr(owner, name, method) if was_own else delattr(owner, name)


class Chains:
    """EAGLE, EAGLE-3, MTP and standalone drafters.

    The pass that extends the drafter's cache gives a step's first draft. The others come from a
    loop at the start of that step, which is usually a CUDA graph.
    """

    def __init__(self, scheduler: Any) -> None:
        outer = scheduler.draft_worker
        self._own = own = outer.draft_worker
        self._module: Any = import_module(names.EAGLE_WORKER)
        for name, parameters in names.DRAFTING.items():
            if getattr(type(own), name) is not getattr(self._module.EagleDraftWorker, name):
                raise Unsupported("it drafts in its own way")
            guard.expect_first(getattr(own, name), parameters)
        guard.expect_positions(self._module.draft_topk1_postprocess, names.ARGMAX_PARAMETERS)
        has_plain_runtime = own.draft_runtime is resolve_name(names.PLAIN_RUNTIME)
        # Its post-verify graphs could not tell which requests have our drafts.
        others = outer._post_verify_graphs, getattr(outer, "adaptive_controller", None)
        if own.topk != 1 or not has_plain_runtime or others != (None, None):
            raise Unsupported("its drafts are not plain chains")
        self.nodes: int = own.speculative_num_steps
        self.target_ids: Tensor | None = own.hot_token_id
        self._loops_are_ours = True

    def install(self, drawer: Drawer, heads: Heads) -> None:
        self._drawer, self._heads = drawer, heads
        self._one = torch.ones(1, 1, device=self._own.device)
        hooks = self._after_prefill, self._after_decode, self._loop, self._draft
        for name, hook in zip(names.DRAFTING, hooks, strict=True):
            _around(self._own, name, hook)

    def _draws_for(self, batch: Any) -> bool:
        """Greedy requests need no q, so a batch of those is spared our work on the host."""
        is_idle = batch.forward_mode.is_idle()
        return self._loops_are_ours and not (is_idle or batch.sampling_info.facts.all_greedy)

    def _after_prefill(self, stock: Any, batch: Any, *args: Any, **keywords: Any) -> Any:
        if not self._draws_for(batch):
            return stock(batch, *args, **keywords)
        with _results_of(self._own.draft_runner, "forward") as results:
            inputs = stock(batch, *args, **keywords)
        self._draw_first(batch, batch.seq_lens, results[-1].logits_output, inputs)
        return inputs

    def _after_decode(self, stock: Any, batch: Any, result: Any, *args: Any, **more: Any) -> None:
        if not self._draws_for(batch):
            return stock(batch, result, *args, **more)
        with (
            _results_of(self._own.draft_runner, "forward") as eager,
            _results_of(self._own.cuda_graph_runner_for_draft_extend, "execute") as replayed,
        ):
            stock(batch, result, *args, **more)
        output = replayed[-1] if replayed else eager[-1].logits_output
        self._draw_first(batch, result.new_seq_lens, output, result.next_draft_input)

    def _draw_first(self, batch: Any, lengths: Tensor, output: Any, inputs: Any) -> None:
        self._drawer.prepare()
        request = DraftRequest(output.next_token_logits, 0, batch.req_pool_indices, lengths)
        inputs.topk_index = self._drawer.draw(request)[:, None]
        self._drawer.begin_step(batch.req_pool_indices_cpu.tolist())

    def _loop(self, stock: Any, batch: Any, *args: Any, **keywords: Any) -> Any:
        nodes: list[int] = []

        def draw(logits: Tensor, positions: Tensor, drafts: Tensor | None, node: int) -> Any:
            nodes.append(node)
            rows, count = self._heads.take_lists(logits) or logits, len(logits)
            places = batch.req_pool_indices[:count], batch.seq_lens[:count]
            earlier = None if drafts is None else drafts[:, :node]
            tokens = self._drawer.draw(DraftRequest(rows, node, *places, earlier, positions))
            if drafts is None:
                return self._one.repeat(count, 1), tokens[:, None]
            drafts[:, node] = tokens
            return self._one.expand(count, 1), tokens[:, None]

        with mock.patch.object(self._module, "draft_topk1_postprocess", draw):
            result = stock(batch, *args, **keywords)
        self._loops_are_ours &= batch.forward_mode.is_idle() or len(nodes) == self.nodes - 1
        return result

    def _draft(self, stock: Any, batch: Any, *args: Any, **keywords: Any) -> Any:
        self._drawer.prepare()
        inputs = stock(batch, *args, **keywords)
        if self._draws_for(batch):
            slots = batch.req_pool_indices_cpu.tolist()
            self._drawer.end_step(slots, batch.req_pool_indices, batch.seq_lens)
        return inputs


class Blocks:
    """DFlash without a selector or a corrector, in the batches that have a CUDA graph."""

    target_ids = None

    def __init__(self, scheduler: Any, processors: DraftProcessors) -> None:
        self._own = own = scheduler.draft_worker
        self._processors, self._size = processors, scheduler.model_config.vocab_size
        if type(own) is not resolve_name(names.DFLASH_WORKER):
            raise Unsupported("it drafts in its own way")
        guard.expect_first(own.forward_batch_generation, "batch")
        self.nodes: int = own.block_size - 1
        has_others = any(x is not None for x in (own.selector, own.lilicorr, own.corrector))
        if has_others or own._is_domino or self.nodes < 1:
            raise Unsupported("its drafts are not the argmax")

    def install(self, drawer: Drawer, _: Heads) -> None:
        self._drawer, self._is_captured = drawer, False
        self._batch: Any = None
        # The sampler is not told the lengths, so a count that rises as fast stands in for them.
        self._steps = torch.zeros((), dtype=torch.int64, device=self._own.device)
        self._processors.draw_block = self._draw
        _around(self._own, "forward_batch_generation", self._step)
        _around(self._own.draft_model_runner, "forward", self._forward)

    def _draw(self, rows: Tensor | SparseLogits, slots: Tensor) -> Tensor:
        self._is_captured = True
        rows = rows[..., : self._size] if isinstance(rows, Tensor) else rows
        return self._drawer.draw(DraftRequest(rows, 0, slots, self._steps.add_(self.nodes + 1)))

    def _step(self, stock: Any, batch: Any, *args: Any, **keywords: Any) -> Any:
        self._drawer.prepare()
        self._batch = None if batch.forward_mode.is_idle() else batch
        return stock(batch, *args, **keywords)

    def _forward(self, stock: Any, *args: Any, **keywords: Any) -> Any:
        output, batch = stock(*args, **keywords), self._batch
        if batch is not None and self._is_captured and output.can_run_graph:
            self._drawer.begin_step(slots := batch.req_pool_indices_cpu.tolist())
            self._drawer.end_step(slots, batch.req_pool_indices, self._steps)
        return output
