"""What the results should be, in float64. Shares nothing with the package."""

import torch


def law(logits, temperature=1.0):
    """The target's distribution for each row."""
    logits = logits.double()
    if temperature == 0:
        ids = torch.arange(logits.shape[-1], device=logits.device)
        at_top = logits == logits.amax(-1, keepdim=True)
        return (ids == torch.where(at_top, ids, len(ids)).amin(-1, keepdim=True)).double()
    weights = ((logits - logits.amax(-1, keepdim=True)) / temperature).exp()
    return weights / weights.sum(-1, keepdim=True)


def follow(picks, drafts):
    """The tokens of one chain whose target picked `picks`, padded with -1."""
    count = 0
    while count < len(drafts) and drafts[count] == picks[count]:
        count += 1
    return picks[: count + 1] + [-1] * (len(drafts) - count)
