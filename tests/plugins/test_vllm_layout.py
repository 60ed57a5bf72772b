"""The kernels behind the vLLM plugin, with no vLLM. Those in vllm_engine/ test it inside one."""

import itertools

import pytest
import torch

from helpers import DTYPES, chains, mixed_filters, schedule
from specdec_jit import Sampling, Status, verify_chain
from specdec_jit._launch import launch
from specdec_jit._sampling import settings_of

DRAFTS = 3


class Layout:
    """A batch as vLLM's model runner holds it. With a `rule`, the drafts are sampled."""

    def __init__(self, count, size, dtype, rule):
        made = chains(count, DRAFTS, size, dtype, sampled=rule is not None)
        self.rule, self.draft, self.tokens = rule, made["draft_logits"], made["draft_tokens"]
        self.rows = DRAFTS + 1 - torch.arange(count) % 5 % 4
        exists = torch.arange(DRAFTS + 1) < self.rows[:, None]
        self.logits = (made["target_logits"] * 2).round()[exists] / 2
        self.slots, self.start = torch.randperm(count), made["offset"] % 1000 + 9
        self.filters = mixed_filters(count) | {"seed": made["seed"]}
        inputs = torch.nn.functional.pad(self.tokens, (1, 0))
        self.batch = {
            "idx_mapping": self.slots.clone(),
            "logits_indices": torch.arange(exists.numel())[exists.flatten()],
            "input_ids": inputs.flatten().int(),
            "prefill_len": torch.full((count,), 9).int(),
            "positions": (self.start[:, None] + torch.arange(DRAFTS + 1)).flatten(),
            "cu_num_logits": torch.nn.functional.pad(self.rows.cumsum(0), (1, 0)).int(),
            "seq_lens": (self.start + self.rows).int(),
        }
        self.faults = torch.zeros(count, 2).int()

    def settings(self, filters):
        names = self.filters if filters else ("temperature", "seed")
        return {name: self.filters[name] for name in names} | {"convention": "vllm"}

    def copy(self, chosen, dtype):
        """Each request gets room for the most rows, as under adaptive verification."""
        rows, columns = len(chosen) * (DRAFTS + 1), self.logits.shape[1]
        plan = torch.tensor(chosen), torch.arange(0, rows + 1, DRAFTS + 1)
        written = [torch.empty(rows, columns, dtype=dtype), torch.empty(len(chosen)).long()]
        written += [torch.empty(rows).long() for _ in range(5)]
        values = self.logits, *self.batch.values(), *plan, DRAFTS + 1
        launch("vllm", "copy_requests", values, tuple(written), True)
        return plan, written

    def verify(self, filters=True, chosen=None, copied=None):
        logits, plan = self.logits, (None if chosen is None else torch.tensor(chosen), None)
        if copied:
            plan, (logits, *_) = self.copy(chosen, copied)
        sampled = torch.full((len(self.rows), DRAFTS + 1), -7)
        counts = [torch.full_like(self.rows, -7).int() for _ in range(2)]
        values = (
            *(logits, *self.batch.values(), *plan, DRAFTS + 1, self.rule == "block"),
            *(*settings_of(Sampling(**self.settings(filters)))[1], None, self.draft, None, None),
            self.filters["temperature"],
        )
        outputs = sampled, *counts, None, self.faults
        launch("vllm", "verify", values, outputs, True)
        return sampled, *counts

    def by_verify_chain(self, filters=True):
        offset = torch.empty_like(self.start).index_put((self.slots,), self.start + 1)
        return verify_chain(
            *(self.logits, self.tokens, self.draft),
            cu_rows=self.batch["cu_num_logits"],
            slots=self.slots,
            rule=self.rule or "token",
            sampling=Sampling(**self.settings(filters), offset=offset),
        )


rules = pytest.mark.parametrize("rule", [None, "token", "block"])


@rules
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("filters", [False, True])
def test_it_is_verify_chain(device, rule, dtype, filters):
    layout = Layout(30, 50257 if device.type == "cuda" else 2051, dtype, rule)
    wanted = layout.by_verify_chain(filters)
    sampled, num_sampled, num_rejected = layout.verify(filters)
    assert torch.equal(sampled, wanted.tokens.long())
    assert torch.equal(num_sampled, wanted.num_accepted + 1)
    assert torch.equal(num_rejected + num_sampled, layout.rows.int())
    chosen = [2, 3, 11, 29]
    for copied in (None, dtype, torch.float32):
        own = layout.verify(filters, chosen, copied)[0]
        assert torch.equal(own[chosen], sampled[chosen]) and (own == -7).all(1).sum() == 26


@pytest.mark.gpu
@rules
@pytest.mark.parametrize("size", [1000, 128256, 151936])
def test_every_schedule_gives_the_same_tokens(cuda, rule, size):
    layout = Layout(12, size, torch.bfloat16, rule)
    wanted = layout.by_verify_chain().tokens.long()
    for shape in itertools.product([1, 4, 16], [1, 3, 31], [1, 2, 4]):
        with schedule(*shape):
            assert torch.equal(layout.verify()[0], wanted), shape


@rules
@pytest.mark.parametrize("value", [-5, 2**30])
@pytest.mark.parametrize("name", ["idx_mapping", "cu_num_logits", "logits_indices"])
def test_a_wild_index_stays_within_its_request(device, rule, name, value):
    layout = Layout(4, 300, torch.bfloat16, rule)
    healthy = layout.verify()[0]
    layout.batch[name][0] = value
    for copied in (None, torch.float32):
        sampled, num_sampled, _ = layout.verify(True, [0, 1, 2, 3], copied)
        assert torch.equal(sampled[1:], healthy[1:])
        assert num_sampled[0] >= 1 and 0 <= sampled[0, 0] < 300
    if name != "logits_indices":
        assert layout.faults[0].tolist() == [2, Status.BAD_LAYOUT]
