"""vLLM's real samplers without a model, and batches for them as its model runner makes them."""

import contextlib
import dataclasses
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from platform_setup import DEVICE
from vllm import sampling_params
from vllm.config import SpeculativeConfig
from vllm.config.watermarking import WatermarkConfig
from vllm.distributed import parallel_state
from vllm.v1.watermarking import create_watermarker
from vllm.v1.watermarking.gpu_sampler import GPUWatermarkSampler
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers, post_update
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler
from vllm.v1.worker.gpu.states import RequestState

from specdec_jit._plugins.vllm import hooks

DRAFTS = 3
THINK, END_THINK = 1, 2
OVERWRITING = {"allowed_token_ids", "_bad_words_token_ids", "thinking_token_budget"}
SCALES_DRAFTS = hasattr(SpeculativeConfig, "draft_temperature_scale")


@dataclasses.dataclass
class SpeculationConfig:
    num_speculative_tokens: int
    enable_adaptive_verification: bool = False
    rejection_sample_method: str = "standard"
    draft_temperature_scale: float | None = None
    use_local_argmax_reduction: bool = False
    synthetic_acceptance_rates: tuple = (0.5,) * DRAFTS
    fly_window_size: int | None = None
    fly_entropy_threshold: float = 0.3
    fly_entropy_top_k: int = 3


@dataclasses.dataclass
class Config:
    speculative_config: SpeculationConfig
    reasoning_config: object
    model_config: object


def make_worker(
    size, slots=12, method="standard", sampled=False, adaptive=False, scale=None, **options
):
    """What the plugin sees of a worker."""
    requests = RequestState(slots, 64, 64, DRAFTS, size, DEVICE)
    reasoning = SimpleNamespace(
        reasoning_start_token_ids=[THINK],
        reasoning_end_token_ids=[END_THINK],
        natural_reasoning_end_token_ids=[END_THINK],
    )
    speculation = SpeculationConfig(DRAFTS, adaptive, method, scale)
    speculation.fly_window_size = 2 if method == "fly" else None
    config = Config(speculation, reasoning, SimpleNamespace(head_dtype=torch.bfloat16))
    arguments = config, slots, size, DEVICE, requests
    options["num_speculative_tokens"] = DRAFTS + 1
    key = options.pop("watermark_key", None)
    if key is None:
        sampler = Sampler(*arguments, **options)
    else:
        watermarker = create_watermarker(WatermarkConfig(key=key))
        sampler = GPUWatermarkSampler(watermarker, *arguments, **options)
    cache = DraftLogitsCache(slots, DRAFTS, size, dtype=torch.bfloat16, fill=0, device=DEVICE)
    runner = object.__new__(GPUModelRunner)
    runner.is_pooling_model, runner.req_states, runner.sampler = False, requests, sampler
    runner.rejection_sampler = RejectionSampler(sampler, speculation, DEVICE, watermark_key=key)
    runner.speculator = SimpleNamespace(draft_logits=cache if sampled else None)
    runner.vllm_config = config
    return SimpleNamespace(
        model_runner=runner,
        load_model=lambda: None,
        compile_or_warm_up_model=lambda: None,
        _maybe_get_memory_pool_context=lambda tag: contextlib.nullcontext(),
    )


def load(worker):
    """Go through the start-up of a worker that is its model's only rank, up to its warm-up."""
    alone = mock.Mock(return_value=SimpleNamespace(world_size=1, rank_in_group=0))
    with mock.patch.multiple(parallel_state, get_tp_group=alone, get_pcp_group=alone):
        hooks._watch(SimpleNamespace(worker=worker))
    worker.load_model()
    return worker


def is_active(worker):
    return hasattr(worker.model_runner.sampler, "specdec_jit")


@dataclasses.dataclass
class Request:
    settings: dict
    drafts: int = DRAFTS
    # How many tokens are missing from the prompt before this step. With 1, the step finishes the
    # prompt, and its drafts are placeholders. With more, it is an earlier chunk.
    prompt_left: int = 0
    prompt: tuple = (THINK, 5, 6, 7, 8, 9)
    resumed: int = 0  # how many of those tokens are earlier output, as after preemption


class Step:
    """Admits the requests into scattered slots, and makes their logits and drafts."""

    def __init__(self, worker, requests, dtype=torch.bfloat16, logits=None):
        self.runner = runner = worker.model_runner
        states = runner.sampler.req_states
        for name in list(states.req_id_to_index):
            states.remove_request(name)
        states.free_indices[:] = torch.randperm(states.max_num_reqs).tolist()
        for n, request in enumerate(requests):
            length = len(request.prompt) - request.resumed
            states.add_request(f"request {n}", length, list(request.prompt), 0, 16)
            slot = states.req_id_to_index[f"request {n}"]
            runner.sampler.add_request(slot, sampling_params.SamplingParams(**request.settings))
        states.apply_staged_writes()
        runner.sampler.apply_staged_writes()

        self.requests = requests
        self.overwrites = any(OVERWRITING & request.settings.keys() for request in requests)
        self.slots = np.array(list(states.req_id_to_index.values()))
        shape = len(requests), DRAFTS + 1, states.vocab_size
        self.target = self._likely_rows(shape, dtype) if logits is None else logits
        draft = (self.target[:, :-1] + torch.randn_like(self.target[:, :-1]) / 2).bfloat16()
        self.draft, self.tokens = None, draft.argmax(-1)
        if isinstance(cache := runner.speculator.draft_logits, DraftLogitsCache):
            heat = torch.tensor([r.settings.get("temperature", 1.0) for r in requests]).to(DEVICE)
            heat *= runner.vllm_config.speculative_config.draft_temperature_scale or 1
            gumbel = -torch.empty_like(draft, dtype=torch.float32).exponential_().log()
            self.tokens = (draft + gumbel * heat[:, None, None]).argmax(-1)
            cache.values[self.slots] = self.draft = draft
        self.rows = np.array([request.drafts + 1 for request in requests])
        self.positions = np.array([len(r.prompt) - r.prompt_left for r in requests])
        self.batch = self._input_batch()
        exists = torch.from_numpy(np.arange(DRAFTS + 1) < self.rows[:, None]).to(DEVICE)
        self.logits = self.target[exists]

    @staticmethod
    def _likely_rows(shape, dtype):
        rows = torch.randn(shape, device=DEVICE).clamp(max=3)
        head = torch.rand(*shape[:2], 12, device=DEVICE).argsort()  # among the tokens of the prompt
        steps = torch.arange(12, device=DEVICE) * 0.3125
        return rows.scatter(2, head, (12 - steps).expand_as(head)).to(dtype)

    def _input_batch(self):
        """Each request has one input more than it has rows, as in a prefill."""
        count, rows = len(self.rows), self.rows
        owners, depths = np.repeat(range(count), rows), np.concatenate([range(n) for n in rows])
        indices = np.arange(rows.sum()) + owners + 1
        ids, positions = np.zeros((2, rows.sum() + count), np.int64)
        ids[indices] = np.pad(self.tokens.cpu(), [(0, 0), (1, 0)])[owners, depths]
        positions[indices] = self.positions[owners] + depths
        cu_rows = np.concatenate([[0], rows.cumsum()]).astype(np.int32)
        seq_lens = np.append(self.positions + rows, 0).astype(np.int32)
        arrays = {
            "idx_mapping": self.slots,
            "expanded_idx_mapping": self.slots[owners],
            "expanded_local_pos": depths.astype(np.int32),
            "seq_lens": seq_lens,
            "input_ids": ids.astype(np.int32),
            "positions": positions,
            "logits_indices": indices,
            "cu_num_logits": cu_rows,
        }
        if self.runner.rejection_sampler.enable_adaptive_verification and rows.sum() > count:
            cu_rows = np.arange(count + 1, dtype=np.int32) * (DRAFTS + 1)  # an upper bound
        return dataclasses.replace(
            InputBatch.make_dummy(count, count, InputBuffers(count, count, DEVICE)),
            idx_mapping_np=self.slots,
            cu_num_logits_np=cu_rows,
            seq_lens_cpu_upper_bound=torch.from_numpy(seq_lens),
            num_draft_tokens=int(rows.sum()) - count,
            **{name: torch.tensor(array, device=DEVICE) for name, array in arrays.items()},
        )

    def use_drafts(self, tokens):
        self.tokens = tokens
        self.batch = self._input_batch()

    def run(self, stock=False, **keywords):
        """Choose a sampler as the model runner does, and call it or the class that it replaced."""
        sampler, more = self.runner.sampler, []
        if self.batch.num_draft_tokens:
            sampler, more = self.runner.rejection_sampler, [self.runner.speculator.draft_logits]
        is_replaced = type(sampler).__module__.startswith("specdec_jit")
        call = (type(sampler).__base__ if stock and is_replaced else type(sampler)).__call__
        # The plugin may edit its logits, and so gets those of no other call.
        logits = self.logits.clone() if self.overwrites else self.logits
        return call(sampler, logits, self.batch, *more, **keywords)

    def advance(self, output):
        """Add the tokens to the texts as the model runner does. The logits and drafts repeat."""
        sampler, states = self.runner.sampler, self.runner.req_states
        post_update(
            *(self.batch.idx_mapping, states.num_computed_tokens.gpu, states.last_sampled_tokens),
            *(sampler.penalties_state.output_bin_counts, output.sampled_token_ids),
            *(output.num_sampled, output.num_rejected, None),
            *(states.all_token_ids.gpu, states.total_len.gpu),
        )
        self.positions += output.num_sampled.cpu().numpy()
        self.batch = self._input_batch()

    def edited_by_vllm(self):
        """The rows after vLLM's processors, temperature and filters, shaped like `target`."""
        batch = self.batch
        rows = self.runner.sampler.apply_sampling_params(
            self.logits,
            *(batch.expanded_idx_mapping, batch.idx_mapping, batch.idx_mapping_np),
            *(x[batch.logits_indices] for x in (batch.positions, batch.input_ids)),
            *(batch.expanded_local_pos, batch.seq_lens_cpu_upper_bound.numpy()),
        )
        exists = torch.from_numpy(np.arange(DRAFTS + 1) < self.rows[:, None]).to(DEVICE)
        return torch.zeros_like(self.target, dtype=torch.float32).index_put((exists,), rows.float())


def texts(output):
    counts = output.num_sampled.tolist()
    return [row[:n] for row, n in zip(output.sampled_token_ids.tolist(), counts, strict=True)]


def reported_logprobs(output, requests):
    """For each request that wants them, the ids, values and ranks that the scheduler reads."""
    lists, found = output.logprobs_tensors and output.logprobs_tensors.tolists(), {}
    for n, (request, count) in enumerate(zip(requests, output.num_sampled.tolist(), strict=True)):
        wanted = request.settings.get("logprob_token_ids") or request.settings.get("logprobs")
        if wanted is not None:
            width = 1 + (len(wanted) if isinstance(wanted, list) else wanted)
            ids, values, ranks, _ = lists.slice_request(n, count)
            found[n] = [torch.tensor(x) for x in (ids[:, :width], values[:, :width], ranks)]
    return found
