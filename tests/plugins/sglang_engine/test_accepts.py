"""SGLang's own functions with the hooks applied. Its own kernels can run only on a GPU."""

import random
from types import SimpleNamespace as Fields
from unittest import mock

import msgspec
import pytest
import torch
from sglang.srt.sampling.sampling_batch_info import SamplingFacts
from sglang.srt.speculative import eagle_post_verify_graphs
from steps import BLOCKS, DEFAULTS, TREES, WITH_Q, Step

import oracle
from helpers import INF, NAN, draw, follows, pack, random_parents
from specdec_jit._plugins.core import faults
from specdec_jit._plugins.sglang.port import names

KINDS = TREES + BLOCKS
VARIANTS = ["plugin", pytest.param("stock", marks=pytest.mark.gpu)]


def made(kind, server, settings, size=3000, nodes=5, **more):
    """Few tokens are likely, so that drafts often stand and paths repeat tokens."""
    server(speculative_use_rejection_sampling=kind == "sampled chain")
    logits = torch.randn(len(settings), nodes, size)
    logits[..., [3, 1030, size - 1]] += 9
    parents = random_parents(nodes) if kind == "tree" else torch.arange(-1, nodes - 1)
    rows = logits[:, parents[1:]] + torch.randn(len(settings), nodes - 1, size)
    q = oracle.likeliest(rows.softmax(-1), 16)
    tokens = torch.nn.functional.pad(draw(q), (1, 0))
    q = q if kind in WITH_Q else None
    return lambda: Step(kind, logits, tokens, settings, parents, q, **more), logits, tokens, parents


def random_requests(count, with_bias=False):
    rng = random.Random(count)
    choices = {
        "temperature": [0.6, 1.5],
        "top_k": [1, 2, 40],
        "top_p": [0.8],
        "min_p": [0.1],
        "frequency_penalty": [0.7, -0.2],
        "presence_penalty": [1.5],
        "repetition_penalty": [1.3],
        "min_new_tokens": [1, 3, 5, 99],
        "logit_bias": [{3: 2.0, 7: 9.0}] if with_bias else [{}],
    }
    return [
        {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.3}
        | {"output": rng.choice([[], [3, 3], [2999, *range(1000, 1100)]]), "stop_token_ids": {1030}}
        for _ in range(count)
    ]


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("kind", ["chain", "tree"])
def test_greedy_requests_follow_the_argmax(kind, variant, plugin, server):
    plugin.is_active = variant == "plugin"
    step, logits, tokens, parents = made(kind, server, [{"top_k": 1}] * 40, nodes=9)
    step = step()
    emitted = step.run()
    for n, (picks, own) in enumerate(zip(logits.argmax(-1).tolist(), tokens.tolist(), strict=True)):
        path, _ = oracle.match_path(lambda node, _, p=picks: p[node], own, parents.tolist())
        assert emitted[n][emitted[n] >= 0].tolist() == [picks[node] for node in path]
        assert step.accept.accept_index[n, : len(path)].tolist() == [9 * n + node for node in path]
    assert (emitted[:, 2] >= 0).any()


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    ("kind", "is_block"), [*((k, False) for k in KINDS), *((k, True) for k in WITH_Q)]
)
def test_two_tokens_follow_sglangs_law(kind, is_block, variant, plugin, server):
    plugin.is_active = variant == "plugin"
    server(
        speculative_use_rejection_sampling=kind == "sampled chain",
        speculative_use_block_verification=is_block,
    )
    filters, count = {"temperature": 0.8, "top_k": 4, "top_p": 0.8}, 12_000
    table = torch.tensor([1.0, 0.9, 0.7, 0.5, 0.4, 0.3, 0.2, 0.1]).expand(8, 8)
    table = torch.stack([row.roll(n) for n, row in enumerate(table)])  # by the previous token
    q = oracle.likeliest(torch.rand(8, 8) + table, 6)
    parents = torch.tensor([-1, 0, 0, 1] if kind == "tree" else [-1, 0, 1])
    tokens = torch.zeros(count, len(parents), dtype=torch.long)
    for node, parent in enumerate(parents.tolist()[1:], 1):
        tokens[:, node] = draw(q[tokens[:, parent]]) if kind in WITH_Q else node
    given = q[tokens[:, :-1]] if kind in WITH_Q else None
    step = Step(kind, table[tokens], tokens, [filters] * count, parents, given)
    first, second = step.run(**{"is_block": is_block} if kind in BLOCKS else {})[:, :2].T
    law, wrong = (oracle.law(table, **filters, convention=c) for c in ("sglang", "vllm"))
    pairs = first * 8 + second.where(second >= 0, draw(law[first]))
    assert follows(pairs, law[0, :, None] * law)
    assert not follows(pairs, wrong[0, :, None] * wrong)
    assert (second >= 0).float().mean() > 0.15


@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_edits_in_the_launch_equal_those_of_sglangs_stages(kind, with_bias, plugin, server):
    mask = pack(torch.rand(60, 5, 3000) < 0.8)
    make, logits, *_ = made(kind, server, random_requests(60, with_bias), mask=mask)
    steps, texts = [make(), make()], []
    steps[1].ask_for_logprobs(chosen_ids=[3])  # which need the edited logits
    for step in steps:
        torch.manual_seed(1)
        texts.append(step.run())
    # Where `min_new_tokens` ends within a step, the plugin's run ends at a stop token.
    is_stop = texts[0] == 1030
    is_cut = (is_stop.cumsum(1) > is_stop) & (texts[0] < 0)
    assert torch.equal(texts[0], texts[1].masked_fill(is_cut, -1))
    assert (texts[0][:, 1] >= 0).sum() > 5 and (texts[0][:, 2] >= 0).any()
    is_untouched = [torch.equal(step.logits, logits.flatten(0, 1)) for step in steps]
    assert is_untouched == [True, False]
    assert not plugin.faults.tensor.any()


def test_seeded_requests_depend_on_their_seed_and_length_alone(server):
    make, *_ = made("chain", server, [{"temperature": 2.0}] * 30, seeds=torch.arange(30))
    later = make()
    later.batch.seq_lens += 1
    assert torch.equal(make().run(), make().run())
    assert not torch.equal(make().run(), later.run())


@pytest.mark.parametrize("kind", ["selector", "dspark"])
def test_a_planned_length_trims_the_run(kind, server):
    make, *_ = made(kind, server, [{}] * 60)
    cutoff, step = torch.arange(60).int() % 6, make()
    torch.manual_seed(1)
    whole = make().run()
    torch.manual_seed(1)
    cut = step.run(cutoff=cutoff)
    assert torch.equal(cut, whole.where(torch.arange(5) < cutoff.clamp(min=1)[:, None], -1))
    assert torch.equal(step.trimmed[0].long(), (cut != whole).sum(1)) and step.trimmed[0].any()


def test_a_step_that_falls_back_gets_its_postponed_edits(plugin, server):
    make, *_ = made(
        "selector", server, random_requests(20), mask=pack(torch.rand(20, 5, 3000) < 0.8)
    )
    step, edited, stock = make(), make(), mock.Mock()
    step.run_stages()
    too_long = torch.zeros(20, 4, 257)
    given = {"candidate_ids": too_long, "q_rows": too_long, "next_token_logits": step.logits}
    assert (
        plugin.accept(names.SELECTOR, stock, None, sampling_info=step.info, **given)
        is stock.return_value
    )
    plugin.is_active = False
    edited.run_stages()
    assert torch.equal(step.logits, edited.logits)


@pytest.mark.parametrize("cause", ["threshold", "watermark", "masks", "shards", "no q"])
def test_what_the_plugin_cannot_do_goes_to_sglang(cause, plugin, server):
    step, stock = made("sampled chain", server, [{}])[0](), mock.Mock()
    given = {"verify_input": step.drafts, "sampling_info": step.info, "vocab_shard": None}
    if cause == "threshold":
        server(speculative_accept_threshold_acc=0.5)
    elif cause == "watermark":
        step.info.facts = msgspec.structs.replace(step.info.facts, watermark=True)
    elif cause == "masks":
        step.info.sampling_mask_batch_indices = torch.tensor([0])
    elif cause == "shards":
        given["vocab_shard"] = object()
    else:
        step.drafts.draft_probs = None
    given["next_token_logits"] = step.logits
    assert plugin.accept(names.EAGLE, stock, **given) is stock.return_value


@pytest.mark.gpu
@pytest.mark.parametrize("kind", BLOCKS)
def test_a_request_for_sampling_masks_keeps_sglangs_cut_among_ties(kind, plugin, server):
    logits, tokens = torch.zeros(4000, 2, 64), torch.ones(4000, 2).long()
    logits[..., :19], q = 1, torch.full((4000, 1, 64), 1 / 64) if kind in WITH_Q else None
    kept = []
    for mask_rows in (None, torch.tensor([0])):
        step = Step(kind, logits, tokens * 3, [{"top_k": 20}] * 4000, q=q)
        step.info.sampling_mask_batch_indices = mask_rows
        step.bounds.max_top_k = step.bounds.uniform_top_k_value = 20
        kept.append(int((step.run().unique() >= 0).sum()))
    assert kept == [64, 20]


def test_greedy_ties_go_to_the_lowest_id_in_a_post_verify_graph(server):
    """Such a graph does not know that some request is greedy."""
    logits = torch.zeros(50, 2, 64).index_fill(2, torch.tensor([7, 9, 30]), 5)
    step = Step("chain", logits, torch.zeros(50, 2).long(), [{"top_k": 1}] * 49 + [{}])
    slot = Fields(
        staged={"temperatures": step.info.temperatures, "top_ks": step.info.top_ks}
        | {"draft_tokens": step.drafts.draft_token, "seq_lens": step.batch.seq_lens}
        | {name: value for name, value in vars(step.drafts).items() if "retrieve" in name}
        | {"req_pool_indices": None},
        facts=SamplingFacts(need_top_k=True),
        **{"tokens_per_request": 2, "max_tree_depth": 2, "logits": step.logits},
        **dict.fromkeys(["unused_sampling_tensor", "logits_layout", "max_top_k", "device"]),
        return_logprob=False,
    )
    picks, _, path = eagle_post_verify_graphs._sample(slot, None)
    assert picks[path[:49, 0]].tolist() == [7] * 49


@pytest.mark.parametrize("kind", ["chain", "dflash"])
@pytest.mark.parametrize(
    ("extreme", "token"),
    [
        ({"logit_bias": {40: INF}}, 40),
        ({"repetition_penalty": 1e-35}, 8),
        ({"repetition_penalty": 1e-300}, 8),
        ({"temperature": 1e39}, 20),
    ],
    ids=str,
)
def test_extreme_values_leave_the_other_settings_in_force(kind, extreme, token, plugin, server):
    logits = torch.full((2, 2, 64), -1.0)
    logits[..., [5, 8, 20]] = torch.tensor([9.0, 2, 3])
    own = {"top_k": 1, "min_new_tokens": 9, "stop_token_ids": {5}, "output": [8]} | extreme
    step = Step(kind, logits, torch.zeros(2, 2).long(), [own, {}])
    assert step.run()[0].tolist() == [token, -1] and not plugin.faults.tensor.any()


def test_edits_that_no_hook_has_taken_are_an_error(plugin, server, monkeypatch):
    monkeypatch.setattr(plugin, "_postponed", None)
    step = made("chain", server, [{"presence_penalty": 1.0}])[0]()
    step.run_stages()
    with pytest.raises(RuntimeError, match="accepted the drafts without them"):
        step.step.commit(None, logits_output=None)


def test_ranks_take_the_first_ones_draws_in_one_broadcast(server):
    group = mock.Mock(world_size=2)
    with mock.patch("specdec_jit._plugins.sglang.port.server.sampling_group", lambda: group):
        made("tree", server, [{"top_k": 1}])[0]().run()
        assert not group.broadcast.called
        (step := made("tree", server, [DEFAULTS])[0]()).run()
    ((buffer,), _), = group.broadcast.call_args_list  # fmt: skip
    buffer.fill_(7)
    assert all((field == 7).all() for field in msgspec.structs.astuple(step.accept))


def test_a_broken_row_is_counted_and_logged_at_a_later_step(plugin, server, messages, monkeypatch):
    monkeypatch.setattr(faults, "_SECONDS_BETWEEN_WARNINGS", 0)
    make, logits, *_ = made("chain", server, [{}] * 3)
    logits[1, 0], logits[2, 0, 5], logits[2, 0, 6] = NAN, NAN, 99
    for _ in range(3):
        tokens = make().run()
        plugin.commit(mock.Mock(), mock.MagicMock())
        assert tokens[1:].tolist() == [[0, -1, -1, -1, -1], [6, -1, -1, -1, -1]]
    assert "flagged 2 steps" in messages()[0] and "BAD_TARGET" in messages()[0]
