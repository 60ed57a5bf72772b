"""What the plugin keeps for each of vLLM's request slots: its settings, and the route it takes."""

import functools
import math

import numpy as np
import torch

from ..._launch.export import VETTED, Fields
from ..._types.logprobs import MOST_LISTED
from ..._types.sampling import CONVENTIONS
from ..core.records import table_of
from .penalties import Penalties
from .port import Samplers

# A request's route is a set of these bits, which say who does what for it.
VLLM_EDITS = 1  # Its logits processors edit a float32 copy of the rows first.
VLLM_FILTERS = 2  # It also scales and filters that copy, for its log-probabilities or masks.
VLLM_SAMPLES = 4  # Its own sampler draws the tokens.
VLLM_SCORES = 8  # Its code gives the log-probabilities.
WE_FILTER = 16
WE_EDIT = 32  # Our launch applies the penalties, the biases or the minimum length.
WE_PENALISE = 64  # We keep the request's history, for that or for its drafts.
WE_SCORE = 128  # Our second launch gives the log-probabilities.
UNKNOWN = 256  # The request uses what we do not know, so all of its steps are vLLM's.
SAMPLES = 512
NEEDS_Q = 1024  # It samples with no seed, so the drafts that we draw for it are not fixed ones.
VLLM_OVERWRITES = 2048  # Its kernels ban tokens or force one, where possible in the batch's logits.
COPIED = VLLM_EDITS | VLLM_FILTERS | VLLM_SAMPLES  # Any other request is verified in place.

_FILTERS = "top_k", "top_p", "min_p"
_PENALTIES = "repetition_penalty", "presence_penalty", "frequency_penalty"
_EDITS = *_PENALTIES, "min_tokens", "list_lengths"
_FLOAT = np.finfo(np.float32)

_RECORD = np.dtype(
    [
        ("seed", np.int64),
        ("temperature", np.float32),
        ("draft_temperature", np.float32),
        ("is_sampled", np.float32),  # the temperature, for rows that are already divided by it
        ("top_k", np.int32),
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("prefill_len", np.int32),
        *((name, np.float32) for name in _PENALTIES),
        ("min_tokens", np.int32),
        ("list_lengths", np.int32, 2),  # of its biases and its stop tokens
        ("is_penalised", np.int32),
        ("is_scored", np.int32),
        ("teaches", np.int32),
        ("draft_invariant", np.int32),
        ("admitted", np.int32),  # The first records list the penalised slots that are new.
    ]
)


def bits_of(routes: np.ndarray) -> int:
    return int(np.bitwise_or.reduce(routes))


def settle_overwrites(routes: np.ndarray) -> bool:
    """Return whether a step's overwrites can be made in place. If not, they get copies instead.

    vLLM's kernels would reach all the batch's requests that have any, and some need their rows.
    """
    overwritten = routes & VLLM_OVERWRITES > 0
    in_place = overwritten & (routes & COPIED == 0)
    if (in_place == overwritten).all():
        return True
    routes[in_place] = routes[in_place] & ~WE_EDIT | VLLM_EDITS
    return False


class Slots:
    """vLLM keeps these settings in pinned host memory, which every block of a launch would read
    across the bus. So they are copied to the device whenever it has admitted requests."""

    def __init__(self, samplers: Samplers) -> None:
        self._state, self._calls = state, _ = samplers.state, samplers.calls
        self._records = np.zeros(state.slots, _RECORD)
        self._table, column = table_of(self._records, state.device)
        self.draft_temperature, self._admitted = column["draft_temperature"], column["admitted"]
        self.prefill_len, self.is_scored = column["prefill_len"], column["is_scored"]
        self.teaches, self.draft_invariant = column["teaches"], column["draft_invariant"]
        self.penalties = Penalties(state, column["is_penalised"], self.prefill_len)
        # See `complete_description` in engines/vllm/args.h for the second limit.
        self.most_listed = min(MOST_LISTED, math.isqrt(state.vocabulary_size))
        self._uploaded = functools.lru_cache(maxsize=16)(self._upload)

        def settings(temperature: str, *names: str) -> Fields:
            own = {"temperature": column[temperature], "convention": CONVENTIONS["vllm"]}
            return own | {name: column[name] for name in ("seed", *names)} | VETTED

        # The fewer of these a launch has, the leaner its kernel.
        self.unfiltered = settings("temperature")
        self.filtered = settings("temperature", *_FILTERS)
        self.edited = self.filtered | settings("temperature", *_EDITS)
        self.edited["history"] = self.penalties.table
        self._longest_lists: list[int] = []
        self.trusts_lists = True  # Otherwise all our drafts are verified as fixed ones.
        self.for_filtered_rows = settings("is_sampled")
        self.for_drafts = settings("draft_temperature", "draft_invariant", *_FILTERS, *_PENALTIES)
        self.for_drafts["history"] = self.penalties.table
        self.update()

    def settings_for(self, used: int) -> Fields:
        """For a launch whose requests' routes have these bits between them."""
        if used & WE_EDIT:
            return self.edited
        return self.filtered if used & WE_FILTER else self.unfiltered

    def on_device(self, indices: np.ndarray) -> torch.Tensor:
        """Return them as a read-only int64 tensor. Most steps have the same batch as the last."""
        return self._uploaded(indices.astype(np.int64).tobytes())

    def update(self) -> None:
        """Take in the requests that vLLM has admitted, with one copy and at most one launch."""
        self._copy_settings()
        self._narrow_lists()
        self.routes = routes = self._choose_routes()
        records = self._records
        records["is_penalised"], records["is_scored"] = routes & WE_PENALISE, routes & WE_SCORE
        records["teaches"], records["draft_invariant"] = routes & SAMPLES, routes & NEEDS_Q == 0
        (admitted,) = (self._state.take_new_slots() & (routes & WE_PENALISE > 0)).nonzero()
        records["admitted"][: len(admitted)] = admitted
        self._calls.upload(records.view(np.uint8).reshape(self._table.shape), self._table)
        if len(admitted):
            self.penalties.admit(self._admitted[: len(admitted)])

    def _upload(self, data: bytes) -> torch.Tensor:
        return self._calls.upload(np.frombuffer(data, np.int64).copy())

    def _copy_settings(self) -> None:
        numbers, records = self._state.numbers(), self._records
        for n, name in enumerate(("bias_count", "stop_count")):
            records["list_lengths"][:, n] = numbers.pop(name)
        numbers["is_sampled"] = numbers["temperature"] != 0
        numbers["top_k"] = numbers["top_k"] * (numbers["top_k"] < self._state.vocabulary_size)
        # vLLM accepts any positive number, and then rounds it to float32.
        penalty = np.maximum(numbers["repetition_penalty"], _FLOAT.smallest_subnormal)
        numbers["repetition_penalty"] = np.minimum(penalty, _FLOAT.max)
        for name, values in numbers.items():
            records[name] = values

    def _narrow_lists(self) -> None:
        """A launch takes shared memory for the whole width of vLLM's tables that it is given."""
        longest = self._records["list_lengths"].max(0, initial=1).tolist()
        if longest != self._longest_lists:
            state, (biases, stops) = self._state, longest
            self._longest_lists = longest
            self.edited |= {
                "bias_ids": state.bias_ids[:, :biases],
                "bias_values": state.bias_values[:, :biases],
                "stop_tokens": state.stop_tokens[:, :stops],
            }

    def _choose_routes(self) -> np.ndarray:
        state, records, needs = self._state, self._records, self._state.needs()
        is_sampled, top, mode = records["is_sampled"] > 0, needs.top_logprobs, state.logprobs_mode
        filters = (records["top_k"] > 0) | (records["top_p"] < 1) | (records["min_p"] > 0)
        # vLLM takes the whole batch when most of it needs that. A seeded text must not depend on
        # whether it does.
        stock = needs.own_sampler | (needs.seed & is_sampled & state.has_own_draws)

        # Raw log-probabilities need the rows as they were. vLLM forces a token after its other
        # edits, so none of ours may be able to undo that.
        is_mild = ~needs.biases & (np.abs(np.log2(records["repetition_penalty"])) < 8)
        needs_copy = (top >= 0) | needs.chosen_logprobs | (needs.thinking_budget & ~is_mild)
        vllm_edits = needs.other_edits | (needs.overwrites & needs_copy)

        we_score = (top >= 0) & (top <= self.most_listed)
        we_score &= ~(needs.chosen_logprobs | vllm_edits | stock)
        # Under batch invariance, a token's value has the bits that vLLM gives it within a prompt.
        we_score &= mode.endswith("logprobs") and not state.is_batch_invariant
        we_score &= not state.returns_masks
        vllm_scores = ((top >= 0) | needs.chosen_logprobs) & ~we_score
        vllm_filters = vllm_scores & (needs.any_processing | state.is_batch_invariant)
        vllm_filters &= mode.startswith("processed")
        # A token has to lie in its mask, so it is drawn from the very rows that vLLM lists.
        vllm_filters |= state.returns_masks

        routes = (needs.biases | needs.penalties) * WE_EDIT
        routes[vllm_edits] = VLLM_EDITS
        routes[vllm_filters], routes[stock] = VLLM_FILTERS, VLLM_SAMPLES
        unknown = needs.unknown if self._calls.can_edit else needs.unknown | (routes & COPIED > 0)
        routes |= (filters & is_sampled) * WE_FILTER | unknown * UNKNOWN
        routes |= is_sampled * SAMPLES | (is_sampled & ~needs.seed & self.trusts_lists) * NEEDS_Q
        routes |= needs.penalties * WE_PENALISE | needs.overwrites * VLLM_OVERWRITES
        return routes | we_score * WE_SCORE | vllm_scores * VLLM_SCORES
