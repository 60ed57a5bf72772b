"""A good call of every public function, with as many of its arguments in use as can be."""

from types import SimpleNamespace

import torch

import specdec_jit as s
from edits import random_edits
from helpers import (
    as_lists,
    bound,
    chains,
    links_of,
    made_up_head,
    mixed_filters,
    pack,
    paths_of,
    trees,
)
from peer_inputs import node_outputs, sglang_sampling, sglang_tree, tokenspeed_sampling, vllm_batch
from specdec_jit.compat import flashinfer, sglang, tensorrt_llm, tokenspeed, vllm

BATCH, SIZE = 6, 40
PARENTS = [-1, 0, 0, 1, 2]
# numpy's narrowest types hold these exactly.
NUMBERS = {"temperature": 0.75, "top_k": 9, "top_p": 0.875, "min_p": 0.125, "seed": 5, "offset": 3}


def bitmask(logits):
    return pack(torch.rand(logits.shape) < 0.5)


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def verifications(function, made):
    logits = made["target_logits"]
    stops = {"stop_tokens": torch.randint(SIZE, (9,)), "max_tokens": torch.arange(BATCH)}
    full = made | mixed_filters(BATCH) | stops
    full |= {"token_bitmask": bitmask(logits), "slots": torch.randperm(BATCH), "logprobs": True}
    full |= {"draft_temperature": torch.rand(BATCH) + 0.5, "enable_pdl": True, "rule": "block"}
    fixed = {name: value for name, value in made.items() if not name.startswith("draft")}
    fixed |= {"draft_tokens": made["draft_tokens"]} if "draft_tokens" in made else {}
    packed = {
        "target_logits": logits.flatten(0, 1),
        "cu_rows": torch.arange(BATCH + 1) * logits.shape[1],
        "draft_logits": None,
        "draft_probs": made["draft_logits"].softmax(-1),
        "draft_vocabulary": s.DraftVocabulary(torch.randperm(SIZE)),
    }
    typical = {"rule": "typical", "typical_threshold": 0.125, "typical_alpha": 0.25}
    described = made | NUMBERS | {"logprobs": s.Logprobs(3, "sampled", entropy=True)}
    return [
        (function, full),
        (function, described | {"out": function(**described)}),
        (function, bound(full) | {"out": function(**full)}),
        (function, made | packed | NUMBERS | {"max_tokens": 2}),
        (function, made | {"seed": None, "generator": None, "draft_temperature": 0.5}),
        (function, fixed | typical),
    ]


def started(slot, prompt, output):
    (history := s.TokenHistory(BATCH, SIZE)).start(slot, prompt, output)
    return history


def extended(tokens, slots):
    history = s.TokenHistory(BATCH, SIZE)
    return history.extend(tokens, slots), history


def with_lists(ids, probs, target_logits, draft_tokens):
    return s.verify_chain(
        target_logits, draft_tokens, draft_probs=s.SparseProbs(ids, probs), seed=1, offset=0
    )


def stored(ids, probs, drawn, draft_logits, slots):
    store, sampling = s.SparseProbs(ids, probs, drawn), s.Sampling(**NUMBERS)
    return s.propose(draft_logits, 1, sampling=sampling, keep=5, slots=slots, out=store)[0]


def stored_whole(log_weights, drawn, draft_logits, slots):
    store, sampling = s.DenseProbs(log_weights, drawn), s.Sampling(**NUMBERS)
    return s.propose(draft_logits, 1, sampling=sampling, slots=slots, out=store)[0]


def remembered(log_weights, drawn, **arguments):
    return s.verify_tree(**arguments, draft_probs=s.DenseProbs(log_weights, drawn), **NUMBERS)


def tuned(draft_logits, target_logits, draft_invariant):
    tuner, sampling = s.DraftTuner(2), s.Sampling(**NUMBERS, draft_invariant=draft_invariant)
    drafts, q = s.propose(draft_logits, 0, sampling=sampling, tuner=tuner)
    result = s.verify_chain(target_logits, drafts, draft_probs=q, sampling=sampling, tuner=tuner)
    return result, tuner.scales


def proposals():
    logits, parents = torch.randn(BATCH, 2, SIZE), torch.tensor(PARENTS)
    layer = {"draft_logits": logits, "node": parents[3:], "children": 2, "drafting": "mixed"}
    layer |= {"draft_tokens": ints(BATCH, 5), "parents": parents, "token_bitmask": bitmask(logits)}
    row = {"draft_logits": logits[:, 0], "node": 1, "keep": 5}
    by_slot = {"draft_logits": logits[:, 0], "slots": torch.randperm(BATCH)}
    vocabulary = {"draft_vocabulary": s.DraftVocabulary(torch.randperm(SIZE)), "enable_pdl": True}
    store, made = s.SparseProbs.empty(BATCH, 3, 5), as_lists(chains(BATCH, 3, SIZE, keep=5), 7)
    lists = {"ids": made["draft_ids"], "probs": made["draft_probs"].nan_to_num()}
    whole = {name: layer[name] for name in layer.keys() - {"draft_tokens", "parents"}}
    rows = torch.randn(BATCH, 2, SIZE)
    drafts, q = s.propose(rows, sampling=s.Sampling(), keep=0)
    tree = {"target_logits": rows, "tokens": drafts.roll(1, 1), "parents": torch.tensor([-1, 0])}
    tree |= {"drafting": "with_replacement", "cu_rows": None}
    invariant = {"draft_invariant": torch.arange(BATCH) % 2}
    return [
        (s.propose, bound(layer | random_edits(logits) | {"seed": 5, "offset": 0})),
        (s.propose, bound(row | vocabulary | {"generator": None})),
        (s.propose, bound(whole | vocabulary | {"seed": 5, "offset": 0, "keep": 0})),
        (
            tuned,
            {"draft_logits": rows, "target_logits": rows.repeat(1, 2, 1)[:, :3] * 3} | invariant,
        ),
        (stored, store._asdict() | by_slot),
        (stored_whole, s.DenseProbs.empty(BATCH, 3, SIZE)._asdict() | by_slot),
        (remembered, q._asdict() | tree | {"slots": torch.arange(BATCH)}),
        (s.DenseProbs.empty, {"slots": BATCH, "nodes": 3, "vocabulary_size": 5}),
        (s.SparseProbs.empty, {"slots": BATCH, "nodes": 3, "keep": 5}),
        (with_lists, lists | {name: made[name] for name in ("target_logits", "draft_tokens")}),
    ]


def listed(ids, logits, token_bitmask):
    lists = s.SparseLogits(ids, logits)
    return s.propose(lists, 0, sampling=s.Sampling(**NUMBERS), token_bitmask=token_bitmask)


def headed(weight, bias, scale, softcap, **call):
    return s.DraftHead(weight, bias, scale=scale, softcap=softcap)(**call)


def head_calls():
    weight, bias, states = made_up_head(SIZE, 24, BATCH)
    head = {"weight": weight, "bias": bias, "scale": 0.75, "softcap": 8.0}
    call = {"hidden_states": states, "keep": 5, "enable_pdl": True}
    lists = s.DraftHead(weight)(states, 9)._asdict()
    return [
        (headed, head | call),
        (s.DraftHead(weight).__call__, call),
        (listed, lists | {"token_bitmask": bitmask(states.new_empty(BATCH, SIZE))}),
    ]


def core_calls():
    parents, logits = torch.tensor(PARENTS), torch.randn(BATCH, SIZE)
    noise = {"seed": torch.arange(BATCH), "offset": torch.arange(BATCH) + 9}
    row = {"logits": logits, "token_bitmask": bitmask(logits), "slots": torch.randperm(BATCH)}
    layer = {"draft_logits": torch.randn(BATCH, 2, SIZE), "nodes": parents[3:], "count": 3}
    first_child, next_sibling = links_of(parents)
    edits = random_edits(logits[:, None])
    penalties = {"repetition_penalty": 1.5, "presence_penalty": 0.5, "frequency_penalty": 0.25}
    path = torch.tensor([[0, 2, 4, -1, -1]] * BATCH)
    return [
        *verifications(s.verify_chain, chains(BATCH, 3, SIZE)),
        *verifications(s.verify_tree, trees(BATCH, parents, SIZE, drafting="mixed")),
        *proposals(),
        *head_calls(),
        (s.sample, row | mixed_filters(BATCH) | noise | {"enable_pdl": True}),
        (s.sample, bound(row | NUMBERS)),
        (s.sample, bound(row | edits | noise)),
        (s.sample, bound(row | edits | penalties | {"min_tokens": 2, "seed": 5, "offset": 0})),
        (s.Logprobs, {"top": 3, "of": "raw", "entropy": True}),
        (s.TokenHistory, {"slots": BATCH, "vocabulary_size": SIZE}),
        (started, {"slot": 2, "prompt": edits["prompts"][0], "output": edits["outputs"][0]}),
        (extended, {"tokens": edits["outputs"], "slots": row["slots"]}),
        (s.sample, {"logits": logits, "temperature": 0.0, "generator": None}),
        (s.sample, {"logits": logits, "seed": 2**63 + 1, "offset": 0}),
        (s.softmax, {"logits": logits, "temperature": 0.75, "out_dtype": torch.float32}),
        (s.softmax, {"logits": logits, "temperature": logits[:, 0].abs(), "out": logits * 0}),
        (s.softmax, {"logits": logits, "enable_pdl": True}),
        (s.draw_children, layer | noise | {"drafting": "mixed", "temperature": torch.rand(BATCH)}),
        (s.draw_children, layer | {"drafting": None, "generator": None, "enable_pdl": True}),
        (s.tree_mask, {"parents": parents, "packed": True}),
        (s.tree_positions, {"parents": parents, "start": noise["offset"]}),
        (s.tree_positions, {"parents": parents, "start": 7}),
        (s.compaction, {"nodes": path, "start": 7, "cu_rows": torch.arange(BATCH + 1) * 6}),
        (s.compaction, {"nodes": path, "start": noise["offset"]}),
        (s.parents_from_choices, {"choices": [[0], [1, 2]], "device": None}),
        (s.parents_from_paths, {"paths": paths_of(parents, 3), "num_nodes": 5}),
        (s.parents_from_links, {"first_child": first_child, "next_sibling": next_sibling}),
        (s.DraftVocabulary, {"draft_to_target": torch.randperm(SIZE)}),
        (s.extract_draft_tokens, extraction()),
    ]


def extraction():
    return {
        "new_draft_tokens": torch.randint(SIZE, (BATCH, 2, 3)),
        "draft_tokens_buffer": ints(BATCH, 5),
        "tokens_gather_idx": torch.tensor([1, 0]),
        "top_k_list": torch.tensor([2, 1]),
        "draft_tokens_indices_cumsum": torch.tensor([0, 1, 4]),
        "cur_draft_idx": 1,
        **{"batch_size": BATCH, "max_draft_len": 2, "max_total_draft_tokens": 4, "max_top_k": 3},
    }


def flashinfer_calls():
    made, logits = chains(BATCH, 3, SIZE), torch.randn(BATCH, SIZE)
    chain = {
        "draft_probs": made["draft_logits"].softmax(-1),
        "draft_token_ids": made["draft_tokens"],
        "target_probs": made["target_logits"].softmax(-1),
        "maybe_output_accepted_token_num": ints(BATCH) + 1,
        "maybe_output_emitted_draft_token_num": ints(BATCH) + 2,
    }
    noise = {"seed": torch.arange(BATCH), "offset": torch.arange(BATCH) + 9}
    heat = {"logits": logits, "temperature": torch.rand(BATCH) + 0.5}
    draws = heat | noise | {"indices": torch.randperm(BATCH), "out": ints(BATCH), "check_nan": True}
    filters = {"top_k": torch.arange(BATCH), "top_p": torch.rand(BATCH)}
    numbers = {"logits": logits} | {k: v for k, v in NUMBERS.items() if k != "min_p"}
    return [
        (flashinfer.softmax, heat | {"out": logits * 0}),
        (flashinfer.softmax, {"logits": logits, "temperature": 0.75}),
        (flashinfer.chain_speculative_sampling, chain | noise),
        (flashinfer.chain_speculative_sampling, chain | {"seed": 5, "offset": 3}),
        (flashinfer.sampling_from_logits, draws),
        (flashinfer.top_k_top_p_sampling_from_logits, draws | filters),
        (flashinfer.top_k_top_p_sampling_from_logits, numbers),
    ]


def engine_calls():
    parents, made = torch.tensor(PARENTS), chains(BATCH, 3, SIZE)
    tokens, picks = torch.randint(2, (2, BATCH, 5))
    greedy = node_outputs(BATCH, 5) | {"candidates": tokens, "target_predict": picks}
    ragged = vllm_batch(made["target_logits"], made["draft_tokens"], made["draft_logits"])
    cache = ragged["draft_logits_cache"].values
    ragged["draft_logits_cache"] = SimpleNamespace(values=cache, row_mapping=torch.arange(9))
    eagle = {
        "logits": torch.randn(BATCH * 5, 3),
        "draft_tokens": tokens[:, 1:],
        "draft_lens": ints(BATCH) + 4,
        "temperature": torch.rand(BATCH),
        "rand_validation": torch.rand(BATCH),
        "paths": paths_of(parents, 3).repeat(BATCH, 1, 1),
        **{"seed": made["seed"], "offset": 3, "status": ints(BATCH) - 1, "greedy_sampling": False},
    }
    heat = {"logits": torch.randn(BATCH, SIZE), "temperature": torch.rand(BATCH, 1)}
    return [
        (sglang.verify_tree_greedy, sglang_tree(parents, tokens) | {"target_predict": picks}),
        (sglang.tree_speculative_sampling_target_only, sglang_sampling(BATCH, parents, SIZE)),
        (tokenspeed.softmax, heat),
        (tokenspeed.verify_chain_greedy, greedy | {"batch_size": BATCH, "num_draft_tokens": 5}),
        (tokenspeed.chain_speculative_sampling_target_only, tokenspeed_sampling(BATCH, 3, 9, True)),
        (tensorrt_llm.eagle_sample_and_accept_draft_tokens, eagle),
        (vllm.rejection_sample, ragged),
    ]


def public_calls():
    return [*core_calls(), *flashinfer_calls(), *engine_calls()]
