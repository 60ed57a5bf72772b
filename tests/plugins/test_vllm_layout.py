"""The kernels behind the vLLM plugin, with no vLLM. Those in vllm_engine/ test it inside one."""

import itertools

import pytest
import torch

from edits import random_edits
from helpers import DTYPES, as_lists, bound, chains, history_of, mixed_filters, pack, schedule
from specdec_jit import Logprobs, Sampling, SparseProbs, Status, TokenHistory, verify_chain
from specdec_jit._launch.export import Export
from specdec_jit._ops import verify
from specdec_jit._types.logprobs import KINDS, new_notes
from specdec_jit._types.sampling import settings_of

DRAFTS = 3
RULES = [None, "token", "block", "sparse token"]
VERIFY, COPY, ADMIT, CATCH_UP = (
    Export("vllm", f"vllm_{name}") for name in ("verify", "copy", "admit", "catch_up")
)


class Layout:
    """A batch as vLLM's model runner holds it. With a `rule`, the drafts are sampled."""

    def __init__(self, count, size, dtype, rule):
        keep = 20 if "sparse" in str(rule) else None
        made = chains(count, DRAFTS, size, dtype, rule is not None, keep)
        self.rule, self.tokens = rule and rule.removeprefix("sparse "), made["draft_tokens"]
        self.draft, self.ids = made["draft_logits"], None
        self.rows = DRAFTS + 1 - torch.arange(count) % 5 % 4
        exists = torch.arange(DRAFTS + 1) < self.rows[:, None]
        self.logits = (made["target_logits"] * 2).round()[exists] / 2
        self.slots, self.start = torch.randperm(count), made["offset"] % 1000 + 9
        self.draft = self.draft if self.draft is None else self.by_slot(self.draft)
        if keep:
            lists = as_lists({"draft_logits": self.draft}, keep)
            self.draft, self.ids = lists["draft_probs"], lists["draft_ids"]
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
        self.edits = random_edits(made["target_logits"][self.slots.argsort()])
        self.list_lengths = torch.randint(3, (count, 2)).int() * torch.tensor([3, 1]).int()
        self.is_described = torch.arange(count) % 3

    def by_slot(self, values):
        return values[self.slots.argsort()]

    def sampling(self, filters, **changes):
        """`filters` may also be "edits", which come with them."""
        names = self.filters if filters else ("temperature", "seed")
        own = {name: self.filters[name] for name in names} | {"convention": "vllm"}
        own |= self.edits if filters == "edits" else {}
        own |= {name: value for name, value in changes.items() if name in own or name == "offset"}
        return bound(own | {"target_logits": self.logits})["sampling"]

    def copy(self, chosen, dtype):
        """Each request gets room for the most rows, as under adaptive verification."""
        rows, columns = len(chosen) * (DRAFTS + 1), self.logits.shape[1]
        plan = {
            "requests": torch.tensor(chosen),
            "copy_rows": torch.arange(0, rows + 1, DRAFTS + 1),
        }
        written = {"copy": torch.empty(rows, columns, dtype=dtype)}
        written["out_slots"] = torch.empty(len(chosen)).long()
        for name in ("sources", "row_slots", "depths", "input_ids", "positions"):
            written[f"out_{name}"] = torch.empty(rows).long()
        COPY.launch(self.batch | plan | written | {"logits": self.logits, "columns": DRAFTS + 1})
        return plan, list(written.values())

    def verify(self, filters=True, chosen=None, copied=None, logprobs=None):
        logits, plan = self.logits, {} if chosen is None else {"requests": torch.tensor(chosen)}
        if copied:
            plan, (logits, *_) = self.copy(chosen, copied)
        outputs = {"sampled": torch.full((len(self.rows), DRAFTS + 1), -7)}
        for name in ("num_sampled", "num_rejected"):
            outputs[name] = torch.full_like(self.rows, -7).int()
        least_length = self.edits["min_tokens"] + self.by_slot(self.start + 1)
        fields = settings_of(self.sampling(filters, min_tokens=least_length))
        fields.pop("history_size", None)
        fields |= {
            "logits": logits,
            "columns": DRAFTS + 1,
            "rule": verify.RULES[self.rule or "token"],
            "draft_logits": self.draft,
            "draft_ids": self.ids,
            "draft_temperature": self.filters["temperature"],
            "list_lengths": self.list_lengths,
            "faults": self.faults,
        }
        if logprobs:
            ids = torch.full((len(logits), 1 + logprobs.top), -7)
            outputs |= {"logprob_token_ids": ids, "logprobs": ids.float()}
            outputs["selected_token_ranks"] = ids[:, 0].clone()
            fields |= {"logprobs_of": KINDS[logprobs.of], "top": logprobs.top}
            fields["is_described"] = self.is_described
            fields["notes"] = new_notes(logits, len(self.rows), DRAFTS + 1)
        VERIFY.launch(self.batch | plan | fields | outputs)
        return tuple(outputs.values())

    def by_verify_chain(self, filters=True, logprobs=False):
        def cut(name, lengths):
            ids = self.edits[name]
            return ids.where(torch.arange(ids.shape[1]) < lengths[:, None], -1)

        lists = dict(zip(["bias_ids", "stop_tokens"], self.list_lengths.T, strict=True))
        lists = {name: cut(name, lengths) for name, lengths in lists.items()}
        sampling = self.sampling(filters, offset=self.by_slot(self.start + 1), **lists)
        return verify_chain(
            *(self.logits, self.tokens, self.draft if self.ids is None else None),
            draft_probs=None if self.ids is None else SparseProbs(self.ids, self.draft),
            cu_rows=self.batch["cu_num_logits"],
            slots=self.slots,
            rule=self.rule or "token",
            sampling=sampling,
            logprobs=logprobs,
        )


def caught_up(texts, counted, lengths, slots, is_penalised, size):
    """A history whose slots were started on their first `counted` tokens as output."""
    history = TokenHistory(len(texts), size)
    for slot, count in enumerate(counted.tolist()):
        history.start(slot, [], texts[slot, :count])
    fields = {
        "idx_mapping": slots,
        "all_token_ids": texts,
        "total_len": lengths,
        "counted": counted,
    }
    fields |= {"is_penalised": is_penalised, "vocabulary_size": size, "history": history._table}
    CATCH_UP.launch(fields)
    return history


rules = pytest.mark.parametrize("rule", RULES)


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


@rules
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("of", ["raw", "sampled"])
def test_so_are_its_edits_and_logprobs(device, rule, dtype, of):
    layout, logprobs = Layout(30, 2051, dtype, rule), Logprobs(40, of)
    wanted = layout.by_verify_chain("edits", logprobs)
    sampled, num_sampled, _, *described = layout.verify("edits", logprobs=logprobs)
    is_emitted = wanted.tokens >= 0  # vLLM's launch goes on after a stop token
    assert torch.equal(sampled[is_emitted], wanted.tokens[is_emitted].long())
    assert not torch.equal(sampled, layout.verify()[0]) and not layout.faults.any()

    exists = torch.arange(DRAFTS + 1) < layout.rows[:, None]
    is_asked = layout.is_described[layout.slots, None] > 0
    is_written = is_asked & (torch.arange(DRAFTS + 1) < num_sampled[:, None])
    assert all((rows[~is_written[exists]] == -7).all() for rows in described)
    chosen = is_emitted & is_asked
    ids, values, ranks = (rows[chosen[exists]] for rows in described)
    assert torch.equal(ids[:, 0], sampled[chosen])
    assert torch.equal(ranks.int(), wanted.ranks[chosen])
    assert torch.equal(values[:, 0], wanted.logprobs[chosen])
    assert torch.equal(values[:, 1:], wanted.top_logprobs[chosen])
    is_listed = wanted.top_ids[chosen] >= 0
    assert torch.equal(ids[:, 1:].where(is_listed, -1).int(), wanted.top_ids[chosen])
    assert all(len({*own} & {*range(2051)}) == 40 for own in ids[:, 1:].tolist())
    assert is_listed.all() == (of == "raw")


def admitted(slots, counts, prompt_bits, lengths):
    history, counted = TokenHistory(*counts.shape), torch.full_like(lengths, -1)
    history._table.fill_(-1)  # what the last request has left
    fields = {"slots": slots, "output_bin_counts": counts, "prompt_bin_mask": prompt_bits}
    ADMIT.launch(fields | {"prefill_len": lengths, "history": history._table, "counted": counted})
    return history, counted


@pytest.mark.parametrize("size", [33, 1024, 2500])
def test_one_launch_starts_the_histories_of_all_new_requests(device, size):
    prompts, outputs = torch.randint(size, (2, 5, 40))
    in_prompt = torch.zeros(5, size).bool().scatter(1, prompts, True)
    counts = torch.zeros(5, size).int().scatter_add(1, outputs, torch.ones_like(outputs).int())
    slots, lengths = torch.tensor([3, 0, 99, 4]).int(), torch.arange(5).int() + 80
    history, counted = admitted(slots, counts, pack(in_prompt), lengths)
    assert counted.tolist() == [80, -1, -1, 83, 84] and (history._table[1:3] == -1).all()
    wanted = history_of(prompts, outputs, size)._table
    for slot in (0, 3, 4):
        for own, tile in zip(history._table[slot], wanted[slot], strict=True):
            assert torch.equal(own[: 1 + own[0]], tile[: 1 + tile[0]])
            assert torch.equal(own[-512:], tile[-512:])


def test_a_history_catches_up_on_the_penalised_slots_of_the_batch(device):
    texts, size = torch.randint(1000, 1050, (4, 90)).int(), 1050
    counted, lengths = torch.tensor([[3, 50, 7, 20], [80, 50, 60, 70]]).int()
    slots, is_penalised = torch.tensor([2, 0, -1, 1]), torch.tensor([1, 1, 0, 1])
    history = caught_up(texts, counted, lengths, slots, is_penalised, size)
    assert counted.tolist() == [80, 50, 7, 20]
    sampling = Sampling(0, frequency_penalty=1.0, history=history)
    result = verify_chain(
        torch.zeros(4, 1, size).index_fill(2, torch.arange(1000), -torch.inf),
        torch.zeros(4, 0).int(),
        sampling=sampling,
        logprobs=Logprobs(50),
    )
    for slot, (ids, values) in enumerate(zip(result.top_ids, result.top_logprobs, strict=True)):
        counts = texts[slot, : counted[slot]].bincount(minlength=size)[ids[0]]
        torch.testing.assert_close(values[0], (-counts.float()).log_softmax(0))


@pytest.mark.gpu
@rules
@pytest.mark.parametrize("size", [1000, 128256, 151936])
def test_every_schedule_gives_the_same_tokens(cuda, rule, size):
    layout = Layout(12, size, torch.bfloat16, rule)
    wanted, edited = layout.by_verify_chain().tokens.long(), layout.verify("edits")[0]
    for shape in itertools.product([1, 4, 16], [1, 3, 31], [1, 2, 4]):
        with schedule(*shape):
            assert torch.equal(layout.verify()[0], wanted), shape
            assert torch.equal(layout.verify("edits")[0], edited), shape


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
