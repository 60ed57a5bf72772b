"""What the results should be, in float64. Shares nothing with the package."""

import math

import numpy as np
import torch


def mended(logits):
    """A NaN is an impossible token, and the tokens at +inf share all the probability."""
    is_infinite = logits == torch.inf
    shared = torch.zeros_like(logits).masked_fill(~is_infinite, -torch.inf)
    return shared.where(is_infinite.any(-1, True), logits.masked_fill(logits.isnan(), -torch.inf))


def law(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, convention="transformers"):
    """The target's distribution for each row."""
    logits = logits.double()
    top = logits.amax(-1, keepdim=True)
    if temperature == 0:
        ids = torch.arange(logits.shape[-1], device=logits.device)
        return (ids == torch.where(logits == top, ids, len(ids)).amin(-1, keepdim=True)).double()
    whole = ((logits - top) / temperature).exp()
    weights = whole * (whole >= min_p) if convention == "vllm" else whole
    if top_k > 0 or top_p < 1:
        descending, order = logits.sort(descending=True, stable=True)
        if convention == "vllm":  # how many tokens come before each
            likelier = order.argsort()
        else:
            likelier = torch.searchsorted(-descending.contiguous(), -logits.contiguous())
        if top_k > 0:
            weights = weights * (likelier < top_k)
        shared = whole if convention == "sglang" else weights
        above = torch.nn.functional.pad(shared.gather(-1, order).cumsum(-1), (1, 0))
        if top_p < 1:
            weights = weights * (
                (above.gather(-1, likelier) < top_p * above[..., -1:]) | (likelier == 0)
            )
    weights = weights * (weights >= min_p)
    return weights / weights.sum(-1, keepdim=True)


def likeliest(law, keep):
    """The `keep` likeliest tokens of each row of a law, renormalised. Ties go to the lowest ids."""
    ids = law.sort(descending=True, stable=True).indices[..., keep:]
    kept = law.scatter(-1, ids, 0)
    return kept / kept.sum(-1, keepdim=True)


def follow(picks, drafts):
    """The tokens of one chain whose target picked `picks`, padded with -1."""
    count = 0
    while count < len(drafts) and drafts[count] == picks[count]:
        count += 1
    return picks[: count + 1] + [-1] * (len(drafts) - count)


def children(tokens, parents, node):
    return [n for n in range(1, len(parents)) if parents[n] == node and tokens[n] >= 0]


def match_path(pick, tokens, parents):
    """The nodes visited when the target picks `pick(node, depth)`, and its last pick."""
    path = [0]
    while True:
        token = pick(path[-1], len(path) - 1)
        holders = [n for n in children(tokens, parents, path[-1]) if tokens[n] == token]
        if not holders:
            return path, token
        path.append(holders[0])


def typical_path(laws, tokens, parents, threshold, alpha, node=0):
    """The longest path of tokens above Medusa's bound, and its probability."""
    entropy = -torch.xlogy(laws[node], laws[node]).sum().item()
    best = [node], 1.0
    for child in children(tokens, parents, node):
        p = laws[node, tokens[child]].item()
        if p > min(threshold, alpha * math.exp(-entropy)):
            path, rest = typical_path(laws, tokens, parents, threshold, alpha, child)
            best = max(best, ([node, *path], p * rest), key=lambda found: (len(found[0]), found[1]))
    return best


def by_running_sum(weights, coin):
    """The first token at which the running sum is above that share of the total."""
    return int((weights.cumsum(0) <= coin * weights.sum()).sum())


def target_only_path(laws, tokens, parents, coins, last_coin, deepest, single=1.0, acc=1.0):
    """SGLang's rule: the nodes visited, the last token, and the (node, token) pairs rejected."""
    path, rejected = [0], []
    while True:
        node, total = path[-1], 0.0
        left = laws[node].double().clone()
        for child in children(tokens, parents, node) if len(path) <= deepest else []:
            if (node, tokens[child]) in rejected:
                continue
            p = laws[node, tokens[child]].item()
            total += p
            if p > 0 and (coins[node] < total / max(acc, 1e-9) or p >= single):
                path.append(child)
                break
            left[tokens[child]] = 0
            rejected.append((node, tokens[child]))
        else:
            return path, by_running_sum(left, last_coin), rejected


def token_rule_path(laws, draft_laws, tokens, coins, last_coin):
    """The textbook rule on a chain whose root is `tokens[0]`: the nodes, and the last token."""
    for node, token in enumerate(tokens[1:]):
        p, q = laws[node].double(), draft_laws[node].double()
        if not coins[node] * q[token] < p[token]:
            return list(range(node + 1)), by_running_sum((p - q).clamp(min=0), last_coin)
    return list(range(len(tokens))), by_running_sum(laws[-1].double(), last_coin)


def edited(row, path=(), prompt=(), output=(), convention="transformers", **settings):
    """One float32 row after a request's edits, in an engine's own steps and order."""
    row, size = row.float().clone(), len(row)

    def counts(tokens):
        return torch.tensor([t for t in tokens if 0 <= t < size], dtype=torch.int64).bincount(
            minlength=size
        )

    def number(name, default=0.0):
        return torch.tensor(settings.get(name, default), dtype=torch.float32)

    @np.errstate(over="ignore", invalid="ignore")
    def add_biases():
        pairs = zip(settings.get("bias_ids", ()), settings.get("bias_values", ()), strict=True)
        values = row.cpu().numpy()  # whose elements are far quicker to reach
        for token, value in pairs:
            if token >= 0 and math.isinf(values[token]) and values[token] == -value:
                values[token] = -math.inf  # a ban outweighs a +inf
            elif token >= 0:
                values[token] += np.float32(value)
        row.copy_(torch.from_numpy(values))

    def repeat(seen):
        factor = number("repetition_penalty", 1.0)
        shrunk = row * (1 / factor) if convention == "vllm" else row / factor.expand(size)
        row[seen] = shrunk.where(row > 0, row * factor)[seen]

    times = counts([*output, *path])
    frequency, presence = (
        number("frequency_penalty") * times,
        number("presence_penalty") * (times > 0),
    )
    if convention == "sglang":
        row -= frequency + presence
        repeat(times > 0)
        add_biases()
    else:
        add_biases()
        repeat(times + counts(prompt) > 0)
        row -= frequency
        row -= presence
    if len(path) < settings.get("min_tokens", 0):
        row[counts(settings.get("stop_tokens", ())) > 0] = -math.inf
    return row


def described(row, token, top, temperature=1.0, **filters):
    """The log-probability and rank of a token, the likeliest ids and theirs, and the entropy."""
    logits = row.double()
    if filters:
        # Filters keep the likeliest tokens, so they do not keep those whose weight underflows.
        logits = logits.masked_fill(law(row, temperature, **filters) == 0, -math.inf)
    logprobs = (logits / temperature).log_softmax(0)
    values, ids = (x[:top].tolist() for x in logprobs.sort(descending=True, stable=True))
    ids = [i if value > -math.inf else -1 for i, value in zip(ids, values, strict=True)]
    missing = top - len(ids)
    return {
        "logprobs": logprobs[token].item(),
        "ranks": int((logits >= logits[token]).sum()),
        "top_ids": ids + [-1] * missing,
        "top_logprobs": values + [-math.inf] * missing,
        "entropy": -torch.xlogy(logprobs.exp(), logprobs.exp()).sum().item(),
    }
