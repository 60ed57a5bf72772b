"""A seed gives the tokens that it gave in the first release."""

import zlib

import pytest
import torch

from helpers import mixed_filters
from specdec_jit import draw_children, sample, verify_chain, verify_tree

BATCH, SIZE = 48, 5000
PARENTS = [-1, 0, 0, 1, 1, 2]


def logits(rows, salt):
    """Integer arithmetic alone makes these, so they are the same on every machine."""
    index = torch.arange(BATCH * rows * SIZE).view(BATCH, rows, SIZE) + salt
    mixed = (index * 48271 % 2147483647) ** 2 % 2147483647
    return (((mixed % 4096).float() / 4096) ** 2) * 4 + (mixed % 499 == 0) * 7


def tokens_of(kind, filters):
    target = logits(len(PARENTS), 0).bfloat16()
    draft = (target + logits(len(PARENTS), 7) / 8).bfloat16()
    noise = {"seed": torch.arange(BATCH) * 977, "offset": torch.arange(BATCH) + 5}
    settings = noise | (mixed_filters(BATCH) if filters else {"temperature": 0.7})
    drafting = "without_replacement"
    children = draw_children(
        draft, torch.arange(len(PARENTS)), 2, drafting=drafting, temperature=1.0, **noise
    )
    sampled = {"draft_temperature": 1.0, "rule": kind.split()[0]}
    if kind == "sample":
        return sample(target[:, 0], **settings | {"seed": 2**63 + 11})
    if kind == "fixed chain":
        return verify_chain(target, draft[:, :-1].argmax(-1), **settings).tokens
    if kind.endswith("chain"):
        drafts = children[:, :-1, 0], draft[:, :-1]
        return verify_chain(target, *drafts, **sampled, **settings).tokens
    tree = children[:, [0, 0, 0, 1, 1, 2], [0, 0, 1, 0, 1, 0]], torch.tensor(PARENTS)
    return verify_tree(target, *tree, draft, drafting=drafting, **sampled, **settings).tokens


# Checksums of the tokens, without filters and with them.
RELEASED = {
    "sample": [2731113025, 3662173062],
    "fixed chain": [2795645125, 3461009291],
    "token chain": [3437105261, 559894764],
    "block chain": [232348368, 1021844301],
    "token tree": [2856341720, 2948561858],
    "block tree": [2892440536, 3613502857],
}


@pytest.mark.parametrize("kind", RELEASED)
def test_seeded_tokens_are_those_released(device, kind):
    tokens = [tokens_of(kind, filters).tolist() for filters in (False, True)]
    assert [zlib.crc32(str(each).encode()) for each in tokens] == RELEASED[kind]
