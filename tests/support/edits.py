"""Random penalties, biases and minimum lengths, and the float32 rows that they stand for."""

import torch

import oracle
from helpers import INF

TEXTS = "prompts", "outputs"  # `helpers.bound` makes a history of these
PENALTIES = "repetition_penalty", "presence_penalty", "frequency_penalty"
EDITS = (*TEXTS, *PENALTIES, "min_tokens", "bias_ids", "bias_values")


def random_edits(logits, is_used=None, length=30, biases=6):
    """An entry for each request of `logits` [B, rows, V]. By default every fourth uses none.

    They often fall on the likely tokens, so that they matter.
    """
    batch, _, size = logits.shape
    likely = logits.cpu().float().nan_to_num().topk(min(3, size)).indices.flatten(1)

    def tokens(count):
        chosen = likely.gather(1, torch.randint(likely.shape[1], (batch, count)))
        is_likely = torch.rand(batch, count) < min(0.5, 4 / max(count, 1))
        ids = chosen.where(is_likely, torch.randint(size, (batch, count)))
        return ids.where(torch.rand(batch, count) < 0.8, -1)

    def choice(off, *others):
        values = torch.tensor([off, *others])[torch.randint(1 + len(others), (batch,))]
        return values.where(is_used, off)

    with torch.device("cpu"):
        is_used = torch.arange(batch) % 4 != 3 if is_used is None else is_used.cpu()
        bans = torch.rand(batch, biases) < 0.2
        made = {
            "repetition_penalty": choice(1.0, 1.1, 1.7, 0.8),
            "presence_penalty": choice(0.0, 0.7, -0.3),
            "frequency_penalty": choice(0.0, 0.3, 1.9, -0.1),
            "min_tokens": choice(0, 1, 2, 10**6),
            "stop_tokens": tokens(2),
            "bias_ids": tokens(biases).where(is_used[:, None], -1),
            "bias_values": (torch.randn(batch, biases) * 4).masked_fill(bans, -INF),
            "prompts": tokens(length),
            "outputs": tokens(length),
        }
    return {name: value.to(logits.device) for name, value in made.items()}


def on_a_copy(arguments):
    """The same call as an engine would make it: on a float32 copy that it has edited."""
    name = "logits" if "logits" in arguments else "target_logits"
    logits, rows = arguments[name], []
    convention = arguments.get("convention", "transformers")
    with torch.device("cpu"):
        for request, own_rows in enumerate(logits.cpu().view(len(logits), -1, logits.shape[-1])):
            own = {k: arguments[k][request].tolist() for k in (*EDITS, "stop_tokens")}
            texts = [own.pop(text) for text in TEXTS]
            for row, path in zip(own_rows, paths_to_nodes(arguments, request), strict=True):
                rows.append(oracle.edited(row, path, *texts, convention, **own))
    copy = torch.stack(rows).view(logits.shape).to(logits.device)
    return {k: v for k, v in arguments.items() if k not in EDITS} | {name: copy}


def paths_to_nodes(arguments, request):
    if "parents" not in arguments:
        drafts = arguments["draft_tokens"][request].tolist() if "draft_tokens" in arguments else []
        return [drafts[:depth] for depth in range(len(drafts) + 1)]
    tokens, parents = (arguments[name][request].tolist() for name in ("tokens", "parents"))
    paths = [[]]
    for node in range(1, len(tokens)):
        paths.append([*(paths[parents[node]] if 0 <= parents[node] < node else []), tokens[node]])
    return paths
