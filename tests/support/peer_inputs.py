"""Arguments in the peers' own layouts, by the peers' own names."""

from types import SimpleNamespace

import torch

from helpers import chains, draw, links_of, trees
from specdec_jit.compat import flashinfer, sglang, tokenspeed, vllm

UNTOUCHED = -7
OUTPUTS = ("predicts", "accept_index", "accept_token_num")


def node_outputs(batch, nodes, width=None):
    shapes = [batch * nodes], [batch, width or nodes], [batch]
    return {name: torch.full(s, UNTOUCHED).int() for name, s in zip(OUTPUTS, shapes, strict=True)}


def sglang_tree(parents, candidates, width=None):
    batch, nodes = candidates.shape
    first_child, next_sibling = links_of(parents)
    return node_outputs(batch, nodes, width) | {
        "candidates": candidates,
        "retrive_index": torch.arange(batch * nodes).view(batch, nodes),
        "retrive_next_token": first_child.repeat(batch, 1),
        "retrive_next_sibling": next_sibling.repeat(batch, 1),
    }


def coins(batch, nodes):
    return {
        "uniform_samples": torch.rand(batch, nodes),
        "uniform_samples_for_final_sampling": torch.rand(batch),
    }


def sglang_sampling(batch, parents, size, width=None):
    """Siblings are distinct if the vocabulary has enough tokens."""
    made = trees(batch, parents, size, drafting="with_replacement" if size < 9 else None)
    probs = made["target_logits"].softmax(-1)
    return (
        sglang_tree(parents, made["tokens"], width)
        | coins(batch, len(parents))
        | {"target_probs": probs, "draft_probs": torch.zeros_like(probs)}
    )


def tokenspeed_sampling(batch, drafts, size, use_draft_prob):
    made = chains(batch, drafts + 1, size)
    return (
        node_outputs(batch, drafts + 1)
        | coins(batch, drafts + 1)
        | {
            "candidates": made["draft_tokens"].roll(1, 1).int(),
            "target_probs": made["target_logits"][:, :-1].softmax(-1),
            "draft_probs": made["draft_logits"].softmax(-1) if use_draft_prob else None,
            "use_draft_prob": use_draft_prob,
            "reject_draft_prob_threshold": 1.5,
        }
    )


def emitted_by(call):
    """The text that a call left in its node outputs, padded with -1."""
    rows = call["accept_index"].long()
    return call["predicts"][rows.clamp(min=0)].where(rows >= 0, -1)


def flashinfer_chains(toy, batch, drafts):
    tokens, prefixes = toy.draft_chains(torch.zeros(batch).long(), drafts, 1.0)
    return {
        "draft_probs": toy.draft[prefixes[:, :-1]].softmax(-1),
        "draft_token_ids": tokens.int(),
        "target_probs": toy.target[prefixes].softmax(-1),
    }


def vllm_batch(target, tokens, draft=None, lengths=None, temperature=0.7, sharded=False):
    """Packs [B, K+1, V] logits before the temperature, and puts the requests in shuffled slots."""
    batch, drafts = tokens.shape
    lengths = torch.full((batch,), drafts) if lengths is None else lengths
    request, local = (torch.arange(drafts + 1) <= lengths[:, None]).nonzero().T.contiguous()
    slots, heat = torch.randperm(batch + 3)[:batch], torch.ones(batch + 3)
    heat[slots] = temperature
    cache = None
    if draft is not None:
        rows = torch.randperm(batch) if sharded else slots
        mapping = torch.full((batch + 3,), -1).index_copy(0, slots, rows).int()
        values = draft.new_zeros(batch + 3 * (not sharded), *draft.shape[1:])
        cache = SimpleNamespace(
            values=values.index_copy(0, rows, draft), row_mapping=mapping if sharded else None
        )
    divisor = heat.where(heat > 0, 1)[slots][request, None]
    return {
        "target_logits": target[request, local] / divisor,
        "draft_logits_cache": cache,
        "draft_sampled": torch.nn.functional.pad(tokens, (1, 0))[request, local].int(),
        "cu_num_logits": torch.nn.functional.pad((lengths + 1).cumsum(0), (1, 0)).int(),
        "pos": torch.randint(5000, (batch,))[request] + local,
        "idx_mapping": slots.int(),
        "expanded_idx_mapping": slots[request].int(),
        "expanded_local_pos": local.int(),
        "temperature": heat,
        "seed": torch.randint(-(2**62), 2**62, (batch + 3,)),
        "num_speculative_steps": drafts,
    }


def vllm_toy_batch(toy, batch, sampled, sharded=False):
    tokens, prefixes = toy.draft_chains(torch.zeros(batch).long(), 3, 0.7 * sampled)
    draft = toy.draft[prefixes[:, :-1]] if sampled else None
    lengths = draw(torch.tensor([0.1, 0.1, 0.2, 0.6]).expand(batch, 4))
    return vllm_batch(toy.target[prefixes], tokens, draft, lengths, sharded=sharded)


def vllm_text(sampled, counts):
    return sampled.where(torch.arange(sampled.shape[1]) < counts[:, None], -1)


def adapter_inputs(batch, size):
    made = chains(batch, 3, size)
    return [
        sglang_sampling(batch, torch.tensor([-1, 0, 0, 1, 2]), size),
        tokenspeed_sampling(batch, 3, size, True),
        vllm_batch(made["target_logits"], made["draft_tokens"], made["draft_logits"], sharded=True),
        [list(node_outputs(batch, nodes).values()) for nodes in (5, 4)],
    ]


def call_every_adapter(tree, chain, ragged, greedy):
    """Returns all that they return or write."""
    links = [tree[name] for name in ("retrive_index", "retrive_next_token", "retrive_next_sibling")]
    p, q, tokens = chain["target_probs"], chain["draft_probs"], chain["candidates"]
    logits, seeds, indices = (ragged[name] for name in ("target_logits", "pos", "cu_num_logits"))
    picks = tree["target_probs"].argmax(-1)
    sglang.verify_tree_greedy(*greedy[0], tree["candidates"], *links, picks)
    sglang.tree_speculative_sampling_target_only(**tree)
    tokenspeed.verify_chain_greedy(*greedy[1], tokens, p.argmax(-1), *tokens.shape)
    tokenspeed.chain_speculative_sampling_target_only(**chain)
    return [
        *(call[name] for call in (tree, chain) for name in OUTPUTS),
        *(*greedy[0], *greedy[1], tree["draft_probs"]),
        *(tokenspeed.softmax(logits), flashinfer.softmax(logits)),
        *flashinfer.chain_speculative_sampling(
            q[:, :-1], tokens[:, 1:], p, tokens[:, 0] + 1, seed=1, offset=0
        ),
        flashinfer.sampling_from_logits(logits, seed=seeds, offset=seeds),
        flashinfer.top_k_top_p_sampling_from_logits(
            logits, 5, 0.8, indices, "joint", seed=1, offset=0
        ),
        *vllm.rejection_sample(**ragged),
    ]
