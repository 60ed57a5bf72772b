"""`propose` returns the q that the settings describe, and puts it where it is asked to."""

import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oracle
from edits import on_a_copy, random_edits
from helpers import (
    CONVENTIONS,
    DRAFTINGS,
    DTYPES,
    INF,
    NAN,
    bound,
    capture,
    chains,
    each_tensor,
    masked,
    mixed_filters,
    pack,
    random_parents,
    schedule,
    setting_of,
)
from ops.test_logprobs import HARD_ROWS
from specdec_jit import DenseProbs, DraftVocabulary, Sampling, SparseProbs, draw_children, propose

OFF = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "convention": "transformers"}


def proposals(batch, size, dtype):
    """Calls that together reach every path of the kernels. Each takes a change to its tensors."""
    made = chains(batch, 1, size, dtype)
    logits = made["target_logits"]
    common = {"draft_logits": logits, "node": 0, "seed": made["seed"], "offset": 0} | mixed_filters(
        batch
    )
    mask = {"token_bitmask": pack(torch.rand(batch, 2, 2 * size) < 0.7)}
    ids, edits = {"ids": torch.randperm(2 * size)[:size]}, random_edits(logits)
    broken = logits.index_fill(0, torch.tensor([1]), NAN)
    stored = {"slots": torch.arange(batch).roll(1) * 2 - 1}
    kinds = [
        stored | {"draft_logits": broken},
        stored | mask | {"keep": 0, "children": 2, "drafting": "mixed"},
        {"draft_logits": (logits / 8).round(), "convention": "vllm", "keep": 9},
        {"keep": 256, "children": 3, "drafting": "without_replacement", "convention": "sglang"},
        edits | {"draft_tokens": made["draft_tokens"], "children": 2, "drafting": "mixed"},
        ids,
        ids | mask,
    ]

    def call(arguments, change=lambda tensor: tensor):
        arguments = each_tensor(arguments, change)
        if "ids" in arguments:
            with torch.device(arguments["ids"].device):
                arguments["draft_vocabulary"] = DraftVocabulary(arguments.pop("ids"))
        if "slots" in arguments:
            kind, width = (DenseProbs, size) if "keep" in arguments else (SparseProbs, 64)
            arguments["out"] = kind.empty(batch, 2, width, arguments["slots"].device)
        return propose(**bound(arguments), enable_pdl=True)

    return [functools.partial(call, common | kind) for kind in kinds]


def dense(q, size):
    rows = torch.zeros(*q.ids.shape[:-1], size + 1, dtype=torch.float64, device=q.ids.device)
    return rows.scatter(-1, q.ids.long() % (size + 1), q.probs.double())[..., :size]


def check(arguments, rows=None):
    """`rows` [B, M, V] are the logits that q is to follow, in the target's order."""
    tokens, q = propose(**bound(arguments))
    rows = arguments["draft_logits"] if rows is None else rows
    got = dense(q, rows.shape[-1])
    for request, own in enumerate(rows):
        settings = {name: setting_of(arguments, request, name, off) for name, off in OFF.items()}
        wanted = oracle.likeliest(oracle.law(own, **settings), arguments.get("keep", 64))
        torch.testing.assert_close(got[request], wanted, rtol=1e-4, atol=1e-30)
    assert (got.gather(-1, tokens.long().view(*got.shape[:-1], -1)[..., :1]) > 0).all()
    assert torch.equal(q.ids >= 0, q.probs > 0) and (q.probs.diff() <= 0).all()


@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize("keep", [1, 7, 64, 256])
def test_q_is_the_likeliest_tokens_under_the_settings(device, convention, keep):
    for size, dtype in zip((9, 1024, 5003), DTYPES, strict=True):
        logits = chains(84, 0, size, dtype)["target_logits"] / 2
        check({"draft_logits": logits, "keep": keep, "convention": convention} | mixed_filters(84))


@pytest.mark.parametrize("rows", HARD_ROWS)
def test_hard_rows(device, rows):
    filters = {"top_k": torch.tensor([0, 40, 40, 300]), "top_p": torch.tensor([1, 1, 0.83, 0.83])}
    for size, convention in zip((4100, 140001, 70), CONVENTIONS, strict=True):
        logits = HARD_ROWS[rows](torch.randn(4, 1, size))
        with schedule(warps=3, device=device):
            check({"draft_logits": logits, "convention": convention} | filters)


@given(st.data())
def test_any_short_row(data):
    values = st.sampled_from([-INF, -3.0, -0.0, 0.0, 0.5, 0.5, 2.0, 2.25])
    logits = torch.tensor([[1.0, *data.draw(st.lists(values, max_size=12))]])
    choices = {
        "temperature": [0.0, 0.6, 3.0],
        "top_k": [0, 1, 2, 5],
        "top_p": [0.0, 0.37, 0.91, 1.0],
        "min_p": [0.0, 0.21, 1.0],
        "convention": CONVENTIONS,
        "keep": [1, 3, 20],
    }
    check({"draft_logits": logits} | {k: data.draw(st.sampled_from(v)) for k, v in choices.items()})


@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize("is_tree", [False, True])
def test_edits_count_the_path_and_the_mask_comes_first(device, convention, is_tree):
    logits = chains(8, 5, 2100)["target_logits"]
    tokens, parents = logits.argmax(-1).roll(-1, 1), random_parents(6).expand(8, -1)
    settings = random_edits(logits) | {"convention": convention, "top_p": 0.95}
    mask = pack(torch.rand(logits.shape) < 0.8)
    path = {"tokens": tokens, "parents": parents} if is_tree else {"draft_tokens": tokens[:, 1:]}
    rows = on_a_copy({"target_logits": masked(logits, mask)} | settings | path)["target_logits"]
    given = {"draft_tokens": tokens, "parents": parents} if is_tree else path
    check({"draft_logits": logits, "token_bitmask": mask} | settings | given, rows)


def test_min_tokens_counts_a_chain_whose_drafts_are_not_given(device):
    sampling = Sampling(0, stop_tokens=torch.tensor([0]), min_tokens=3)
    tokens, _ = propose(torch.tensor([2.0, 1.0]).expand(1, 4, 2), 1, sampling=sampling)
    assert tokens.tolist() == [[1, 1, 0, 0]]


@pytest.mark.parametrize("uses", ["nothing", "mask", "biases"])
def test_a_smaller_vocabulary_gives_the_target_s_ids(device, uses):
    ids, logits = torch.randperm(5000)[:1500], torch.randn(6, 2, 1500) * 3
    rows = torch.full((6, 2, 5000), -INF).index_copy(2, ids, logits)
    arguments = {"draft_logits": logits, "draft_vocabulary": DraftVocabulary(ids), "top_p": 0.9}
    if uses == "mask":
        arguments["token_bitmask"] = pack(torch.rand(rows.shape) < 0.5)
        rows = masked(rows, arguments["token_bitmask"])
    if uses == "biases":
        biased = torch.tensor([ids[7], ids[900], 9000])
        arguments |= {"bias_ids": biased, "bias_values": torch.full((3,), 11.0)}
        rows[..., biased[:2]] += 11
    check(arguments, rows)


@pytest.mark.parametrize("drafting", DRAFTINGS)
@pytest.mark.parametrize("size", [200, 300000])
def test_a_list_that_loses_no_token_draws_what_draw_children_does(device, drafting, size):
    ids = torch.cat([torch.arange(70), torch.randint(size, (60,)), torch.arange(70) + size // 2])
    ids[-9:] = (torch.arange(9) + 2**17) % size  # in the same stripe as the first
    logits = torch.full((40, 2, size), -INF).index_copy(2, ids, torch.randn(40, 2, 200))
    nodes, noise = torch.tensor([5, 2]), {"seed": torch.arange(40), "offset": 7}
    noise["temperature"] = torch.arange(40) % 4 * 0.6
    tokens, _ = propose(
        logits, nodes, sampling=Sampling(**noise), keep=200, children=3, drafting=drafting
    )
    assert torch.equal(tokens, draw_children(logits, nodes, 3, drafting=drafting, **noise))


def test_every_way_to_name_the_nodes_fills_the_same_store(device):
    logits, slots = torch.randn(3, 2, 90), torch.tensor([4, 0, 2])
    common = {"sampling": Sampling(0.8, seed=torch.arange(5), offset=0), "keep": 6, "slots": slots}
    tokens, q = propose(logits, 1, sampling=Sampling(0.8, seed=slots, offset=0), keep=6)
    wanted = SparseProbs.empty(5, 4, 8)
    wanted.ids[slots, 1:3, :6], wanted.probs[slots, 1:3, :6], wanted.drawn[slots, 1:3, :2] = q

    for node in (1, torch.tensor(1), torch.tensor([1, 2]), torch.tensor([[1, 2]] * 3).int()):
        store = SparseProbs.empty(5, 4, 8)
        store.ids[slots, 1:3] = 7
        own, returned = propose(logits, node, out=store, **common)
        assert returned is store
        torch.testing.assert_close((own, store), (tokens, wanted), rtol=0, atol=0)
    store = SparseProbs.empty(5, 4, 8)
    first, _ = propose(logits[:, 0], torch.tensor([1, 1, 1]), out=store, **common)
    column = SparseProbs(*(part[:, 2] for part in store))
    second, _ = propose(logits[:, 1], 2, out=column, **common)
    own = torch.stack([first, second], 1)
    torch.testing.assert_close((own, store), (tokens, wanted), rtol=0, atol=0)


def test_what_cannot_be_drawn_is_minus_one_and_harms_no_neighbour(device):
    logits, store = torch.randn(7, 30), SparseProbs.empty(7, 2, 4)
    logits[1], logits[2], store.ids[:] = NAN, -INF, 5
    temperature = torch.tensor([1, 1, 1, -1, 1, 1, 1.0])
    slots, nodes = torch.tensor([0, 1, 2, 3, 7, 5, 6]), torch.tensor([0, 0, 0, 0, 0, 2, -1])
    tokens, _ = propose(
        logits, nodes, sampling=Sampling(temperature), keep=4, slots=slots, out=store
    )
    assert tokens[0] in logits[0].topk(4).indices and tokens[1:].eq(-1).all()
    assert store.ids[1:4, 0].eq(-1).all() and store.ids[4:].eq(5).all()
    _, q = propose(logits, nodes, sampling=Sampling(temperature), keep=4)
    assert q.ids.ge(0).any(1).tolist() == [True, False, False, False, True, True, False]


def test_children_end_with_the_list(device):
    logits = torch.tensor([[0.0, 3, 1, 2]])
    for drafting in DRAFTINGS[1:]:
        tokens, _ = propose(logits, sampling=Sampling(top_k=2), children=3, drafting=drafting)
        assert sorted(tokens[0].tolist()) == [-1, 1, 3]
    tokens, q = propose(logits, sampling=Sampling(0), keep=2, children=3, drafting="mixed")
    assert tokens.tolist() == [[1, 3, 2]] and q.ids.tolist() == [[1, -1]] and q.probs[0, 0] == 1


@pytest.mark.gpu
def test_a_captured_call_follows_its_tensors(cuda):
    logits, node, offset = torch.randn(64, 3000), torch.tensor(0), torch.zeros(64).long()
    sampling, store = Sampling(seed=3, offset=offset), SparseProbs.empty(64, 2)
    call = functools.partial(propose, logits, node, sampling=sampling, out=store)
    first = call()[0]
    graph, (tokens, _) = capture(call)
    node += 1
    offset += 5
    graph.replay()
    assert torch.equal(store.ids[:, 0], store.ids[:, 1])
    assert torch.equal(tokens, call()[0]) and not torch.equal(tokens, first)


def test_it_passes_through_torch_compile(device):
    logits, sampling = torch.randn(3, 2, 50), Sampling(top_k=9, seed=1, offset=0)
    stores = [SparseProbs.empty(3, 3) for _ in range(2)]

    def call(store):
        return propose(logits, 1, sampling=sampling, out=store)[0], propose(
            logits, 0, sampling=sampling
        )

    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close((compiled(stores[0]), stores[0]), (call(stores[1]), stores[1]))


def test_a_bad_argument_is_named(device):
    good = {"draft_logits": torch.zeros(2, 3, 40), "sampling": Sampling(), "keep": 8}
    tokens = torch.zeros(2, 2).int()
    for changes, error, message in [
        ({"keep": 257}, ValueError, "keep must be from 0 to 256"),
        ({"draft_logits": torch.zeros(40)}, ValueError, r"draft_logits must have shape \[B, V\]"),
        ({"sampling": None}, TypeError, "sampling must be a specdec_jit.Sampling"),
        ({"children": 2}, ValueError, "drafting must be one of"),
        ({"children": 0}, ValueError, "children must be from 1 to 256"),
        ({"node": -1}, ValueError, "node must leave room for 3 of 1024 nodes"),
        ({"node": torch.zeros(2).int()}, ValueError, r"node must have shape \[3\] or \[2, 3\]"),
        ({"node": 1, "out": SparseProbs.empty(2, 3, 8)}, ValueError, "room for 3 of 3 nodes"),
        ({"out": DenseProbs.empty(2, 3, 40)}, ValueError, "DenseProbs for keep=0"),
        ({"out": SparseProbs.empty(3, 3, 8)}, ValueError, r"out.ids must have shape \[2, nodes"),
        ({"out": SparseProbs.empty(2, 3, 7)}, ValueError, "with M from keep, which is 8"),
        ({"out": tokens}, TypeError, "out must be a SparseProbs"),
        ({"parents": tokens}, ValueError, "draft_tokens is needed for parents"),
        ({"draft_tokens": tokens[:1]}, ValueError, r"draft_tokens must have shape \[2, 2\]"),
        ({"draft_vocabulary": DraftVocabulary(torch.arange(9))}, ValueError, "a logit for each"),
    ]:
        with pytest.raises(error, match=message):
            propose(**good | changes)
