"""What each rank of a real process group checks. Run as `ranks.py FOLDER BACKEND DEVICE RANKS`."""

import random
import sys
from contextlib import contextmanager
from dataclasses import asdict
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import specdec_jit
from configurations import configuration
from helpers import INF, NAN, capture, chains, follows, made_up_head, pack, random_parents, trees
from specdec_jit import distributed

ROWS = "target_logits", "logits"


def sliced(rows, width=None, padding=NAN, group=None):
    """This rank's shard, after padding with what would win or break the row if it were read."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    width = width or -(-rows.shape[-1] // ranks)
    if padding is not None:
        rows = torch.nn.functional.pad(rows, (0, width * ranks - rows.shape[-1]), value=padding)
    return rows[..., rank * width : (rank + 1) * width]


def assert_same(ours, theirs, note=""):
    both = (result if torch.is_tensor(result) else asdict(result) for result in (ours, theirs))
    torch.testing.assert_close(*both, rtol=0, atol=0, equal_nan=True, msg=lambda m: f"{note} {m}")


@contextmanager
def collectives():
    """Yields a list of the bytes that this rank receives in each."""
    received = []

    def watched(function):
        def call(out, *rest):
            received.append(out.nbytes)
            return function(out, *rest)

        return call

    names = {"all_to_all_single", "all_gather_single", "all_gather_into_tensor"} & set(dir(dist))
    with mock.patch.multiple(dist, **{name: watched(getattr(dist, name)) for name in names}):
        yield received


class Sharded:
    """The ops of `specdec_jit`, which shard their rows in a random one of the possible ways."""

    def __init__(self, seed):
        self.rng = random.Random(seed)

    def __getattr__(self, op):
        def call(**arguments):
            rows = next(arguments.pop(name) for name in ROWS if name in arguments)
            size, ranks = rows.shape[-1], dist.get_world_size()
            padding = self.rng.choice([NAN, 1e4, None] if size > 1 else [NAN])
            width = -(-size // ranks) + (padding is not None) * self.rng.choice([0, 1, 64])
            for name in ("draft_logits", "draft_probs"):
                if torch.is_tensor(arguments.get(name)) and self.rng.random() < 0.7:
                    arguments[name] = sliced(arguments[name], width, padding)
            local = sliced(rows, width, padding)
            return getattr(distributed, op)(local, vocabulary_size=size, **arguments)

        return call


def check_random_calls(device):
    """Every rule, setting, layout and bad value, with each kind of seed, and also greedily."""
    for seed in range(120):
        made = configuration(seed)
        if made.op in ("softmax", "draw_children"):
            continue
        unseeded = {"seed": None, "offset": None}
        for changes in ([{}, {"seed": seed, "offset": 3}, unseeded][seed % 3], {"temperature": 0}):
            results = []
            for ops in (Sharded(seed), specdec_jit):
                torch.manual_seed(seed)
                results.append(made.call(device, True, ops, **changes))
            assert_same(*results, f"configuration {seed} with {changes}")


def check_greedy_rows(device):
    """Ties go to the lowest id, and a shard with nothing possible does not break its row."""
    rows = torch.full((6, 1, 48), -INF, device=device)
    rows[0, 0, [5, 47]], rows[1, 0, 47] = 1, -5
    rows[2, 0, [1, 46]], rows[3, 0, [1, 46]] = (rows.new_tensor(x) for x in ([NAN, 3], [3, NAN]))
    rows[4, 0, 30] = INF
    drafts = rows.new_zeros(6, 0, dtype=torch.int32)
    result = distributed.verify_chain(sliced(rows), drafts, temperature=0)
    assert result.tokens.flatten().tolist() == [5, 47, 46, 1, 30, 0]
    assert result.status.tolist() == [0, 0, 1, 1, 0, 1]


def check_bad_layouts(device):
    made = {k: v.to(device) for k, v in chains(7, 2, 96).items()}
    rows, q = made.pop("target_logits").flatten(0, 1), made.pop("draft_logits")
    cu_rows = torch.tensor([0, 3, 3, 9, 2, 4, 21, 22], device=device)
    slots = torch.tensor([6, -1, 0, 0, 3, 7, 2], device=device)
    for count in (21, 0):
        for more in ({"temperature": 0}, {}, {"slots": slots}):
            more |= made | {"cu_rows": cu_rows}
            ours = distributed.verify_chain(sliced(rows[:count]), draft_logits=sliced(q), **more)
            assert_same(ours, specdec_jit.verify_chain(rows[:count], draft_logits=q, **more))
            assert ours.status.count_nonzero() >= 5


def check_traffic(device):
    """A call has a fixed number of collectives, and a rank receives only its share of the rows."""
    ranks = dist.get_world_size()
    for batch in (1, ranks + 1, 4 * ranks):
        made = {k: v.to(device) for k, v in chains(batch, 3, 4800).items()}
        rows, q = made.pop("target_logits"), made.pop("draft_logits")
        share = -(-batch // ranks) * rows[0].nbytes
        for more, count, most in (
            ({"temperature": 0}, 1, 16 * 4 * batch * ranks),
            ({"top_k": 5}, 2, share),
            ({"draft_logits": sliced(q)}, 3, share),
        ):
            with collectives() as received:
                distributed.verify_chain(sliced(rows), **made, **more)
            assert len(received) == count and max(received) <= most, (more.keys(), received)


def check_unseeded_calls(device):
    """The ranks' generators differ or agree. Either way the results agree and follow the law."""
    law = torch.arange(1.0, 25) / 300
    rows = sliced(law.log().to(device).expand(24_000, 24))
    for seed in (dist.get_rank(), 0):
        torch.manual_seed(seed)
        tokens = distributed.sample(rows).cpu()
        everyone = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, tokens)
        assert all(torch.equal(tokens, theirs) for theirs in everyone)
        assert follows(tokens, law.tolist()) and not follows(tokens, law.flip(0).tolist())
        assert not torch.equal(*tokens.view(max(len(everyone), 2), -1)[:2])
        assert not torch.equal(tokens, distributed.sample(rows).cpu())


def check_bad_arguments(device):
    """They raise on every rank, those that have no request to verify too."""
    rows, drafts = sliced(torch.randn(1, 3, 48, device=device)), torch.zeros(1, 2).long().to(device)
    wide = rows.shape[-1] * dist.get_world_size()
    for name, changes in {
        "local_logits": {"local_logits": rows.long()},
        "target_logits": {"local_logits": rows[:, :2]},
        "draft_tokens": {"draft_tokens": drafts.float()},
        "top_p": {"top_p": 2.0},
        "temperature": {"temperature": rows.new_ones(2)},
        "token_bitmask": {"token_bitmask": pack(torch.ones(1, 2, 48).bool()).to(device)},
        "draft_logits": {"draft_logits": rows},
        "rule": {"rule": "best", "temperature": 0},
        "vocabulary_size": {"vocabulary_size": 0},
        "columns": {"vocabulary_size": 100 * wide, "local_logits": rows[..., :1]},
        "group": {"group": "world"},
        "drafting": {"drafting": "mixed"},
        "generator": {"seed": 1, "generator": torch.Generator(device)},
    }.items():
        with collectives() as received, pytest.raises((TypeError, ValueError), match=name):
            distributed.verify_chain(**{"local_logits": rows, "draft_tokens": drafts} | changes)
        assert received == []
    assert distributed.verify_chain(rows[:0], drafts[:0]).tokens.shape == (0, 3)


def check_uneven_slices(device):
    ranks, rank = dist.get_world_size(), dist.get_rank()
    rows = torch.randn(6, 50257, device=device)
    for settings in ({"temperature": 0}, {"seed": 1, "offset": 0}):
        ours = distributed.sample(sliced(rows, padding=None), **settings)
        assert_same(ours, specdec_jit.sample(rows, **settings))
    ours = distributed.sample(sliced(rows, padding=None), vocabulary_size=50232, temperature=0)
    assert_same(ours, specdec_jit.sample(rows[:, :50232], temperature=0))
    for size in (None, 50257) if ranks > 2 else ():
        with pytest.raises(ValueError, match=r"only the last slices may be short.*torch\.chunk"):
            distributed.sample(rows.tensor_split(ranks, -1)[rank], vocabulary_size=size)


def check_a_drafter_with_other_padding(device):
    made = {k: v.to(device) for k, v in chains(9, 2, 9600).items()}
    rows, q = made.pop("target_logits"), made.pop("draft_logits")[..., :9552]
    made["draft_tokens"] %= 9552
    expected = specdec_jit.verify_chain(rows, draft_logits=q, **made)
    for own in (q, sliced(q)):
        assert_same(distributed.verify_chain(sliced(rows), draft_logits=own, **made), expected)
    if dist.get_world_size() > 1:
        with pytest.raises(ValueError, match="neither slices nor whole rows"):
            distributed.verify_chain(sliced(rows), draft_logits=sliced(q[..., :7200]), **made)


def check_proposals(device):
    """Two steps on one store, with a dropped draft. Without a seed the ranks still agree."""
    target, draft = torch.randn(2, 7, 3, 1001, device=device) * 3
    slots = torch.tensor([8, 0, 1, 5, 4, 3, 2], device=device)
    for kind, width in ((specdec_jit.SparseProbs, 9), (specdec_jit.DenseProbs, 1001)):
        steps = []
        for ops, rows in ((specdec_jit, lambda x: x), (distributed, partial(sliced, padding=None))):
            store = kind.empty(9, 2, width, device)
            common = {"sampling": specdec_jit.Sampling(0.8, seed=3, offset=1), "slots": slots}
            drafts, _ = ops.propose(rows(draft[:, :2]), 0, out=store, **common)
            for own in (drafts.where(drafts % 2 == 0, -1), drafts * 0 - 1):
                steps.append(ops.verify_chain(rows(target), own, draft_probs=store, **common))
        assert_same(steps[0], steps[2]), assert_same(steps[1], steps[3])
    torch.manual_seed(dist.get_rank())
    flat = sliced(torch.zeros(50, 48, device=device))
    everyone = [None] * dist.get_world_size()
    drafts, _ = distributed.propose(flat, 0, sampling=specdec_jit.Sampling())
    dist.all_gather_object(everyone, drafts.tolist())
    assert all(theirs == everyone[0] for theirs in everyone) and len(set(everyone[0])) > 10


def check_draft_heads(device):
    """Slices may be padded, short or empty. The ranks exchange only short lists."""
    ranks = dist.get_world_size()
    for size, width, padding, keep in (
        (3001, None, None, 64),
        (900, 512, NAN, 200),
        (5, 9, 1e4, 3),
    ):
        weight, bias, states = (x.to(device) for x in made_up_head(size, 200, 7))
        width = width and max(width, -(-size // ranks))
        own_weight, own_bias = (sliced(x.movedim(0, -1), width, padding) for x in (weight, bias))
        options = {"scale": 0.5, "softcap": 30.0}
        whole = specdec_jit.DraftHead(weight, bias, **options)
        head = distributed.DraftHead(own_weight.T, own_bias, vocabulary_size=size, **options)
        with collectives() as received:
            lists = head(states, keep)
        assert received == [ranks * 7 * max(keep, 64) * 12]
        torch.testing.assert_close(lists, whole(states, keep), rtol=0, atol=0)
        weight.neg_(), own_weight.copy_(sliced(weight.T, width, padding))
        head.refresh(), whole.refresh()
        torch.testing.assert_close(head(states[None]), whole(states[None]), rtol=0, atol=0)
    assert head(states[:0]).ids.shape == (0, 64)
    torch.manual_seed(dist.get_rank())
    drafts, _ = distributed.propose(head(states * 0), 0, sampling=specdec_jit.Sampling(99.0))
    everyone = [None] * ranks
    dist.all_gather_object(everyone, drafts.tolist())
    assert all(theirs == everyone[0] for theirs in everyone) and len(set(everyone[0])) > 1

    weight, mesh = weight.new_ones(8 * ranks, 200).cumsum(0), init_device_mesh(device, (ranks,))
    divided = DTensor.from_local(sliced(weight.T).T, mesh, [Shard(0)])
    assert_same(
        distributed.DraftHead(divided)(states).ids, specdec_jit.DraftHead(weight)(states).ids
    )


def check_dtensors_and_groups(device):
    """With an even number of ranks, there are two replicas that verify different batches."""
    ranks = dist.get_world_size()
    mesh = init_device_mesh(device, (2 - ranks % 2, ranks // (2 - ranks % 2)))
    group = mesh.get_group(1)
    torch.manual_seed(mesh.get_local_rank(0))
    made = trees(5, random_parents(6), 1001, drafting="with_replacement")
    made = {k: v.to(device) if torch.is_tensor(v) else v for k, v in made.items()}
    expected = specdec_jit.verify_tree(**made)
    whole = made.pop("target_logits"), made.pop("draft_logits")

    def as_dtensor(rows, *placements):
        local = sliced(rows, padding=None, group=group)
        return DTensor.from_local(local, mesh, placements, shape=rows.shape, stride=rows.stride())

    rows, q = (as_dtensor(x, Replicate(), Shard(2)) for x in whole)
    assert_same(distributed.verify_tree(rows, draft_logits=q, **made), expected)
    out = specdec_jit.VerifyResult(**{k: torch.zeros_like(v) for k, v in vars(expected).items()})
    more = {"group": group, "vocabulary_size": 1001, "draft_logits": whole[1], "out": out}
    assert distributed.verify_tree(sliced(whole[0], group=group), **made, **more) is out
    assert_same(out, expected)
    for placements in ([Replicate(), Shard(0)], [Replicate()] * 2, [Shard(2)] * 2):
        with pytest.raises(ValueError, match="sharded once"):
            distributed.verify_tree(as_dtensor(whole[0], *placements), draft_logits=q, **made)
    if ranks % 2 == 0:
        with pytest.raises(ValueError, match="not those of group"):
            distributed.verify_tree(rows, draft_logits=q, **made, group=dist.group.WORLD)


def check_capture(device):
    made = {k: v.to(device) for k, v in chains(9, 3, 5000).items()}
    rows = made.pop("target_logits").flatten(0, 1)
    made["cu_rows"] = torch.arange(10, device=device) * 4
    for more in ({"temperature": 0}, {"top_k": 20, "logprobs": specdec_jit.Logprobs(3)}):
        local = sliced(rows).clone()
        graph, result = capture(lambda: distributed.verify_chain(local, **made, **more))  # noqa: B023
        rows = rows.roll(1, 0)
        local.copy_(sliced(rows))
        graph.replay()
        assert_same(result, specdec_jit.verify_chain(rows, **made, **more))


def run(rank, folder, backend, device, ranks):
    torch.set_num_threads(1)
    dist.init_process_group(backend, f"file://{folder}/meeting", timedelta(minutes=5), ranks, rank)
    with specdec_jit.warm_up():
        for name, check in globals().items():
            if name.startswith("check_") and (name != "check_capture" or backend == "nccl"):
                torch.manual_seed(0)
                check(device)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    *words, count = sys.argv[1:]
    torch.multiprocessing.start_processes(
        run, (*words, int(count)), int(count), start_method="fork"
    )
