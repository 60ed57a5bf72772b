"""The rule code is exact: the law of whole texts, by enumeration, to 1e-12."""

import ctypes
import itertools
import math

import numpy as np
import pytest

import native
from exact import Laws, Luck, outcomes

SIZE = 3
KINDS = ["dense", "zeros", "equal", "one-hot p", "one-hot q", "disjoint"]


def models(kind, seed):
    """Return the target's and the drafter's laws, as functions of the prefix."""

    def laws(prefix):
        rng = np.random.default_rng([seed, len(prefix), *prefix])
        p, q = rng.dirichlet(np.ones(SIZE), 2)
        one, other = np.eye(SIZE)[rng.integers(SIZE, size=2)]
        p, q = {
            "dense": (p, q),
            "zeros": (p * (1 - one), q * (1 - other)),
            "equal": (p, p),
            "one-hot p": (one, q),
            "one-hot q": (p, other),
            "disjoint": (p * (1 - one), one),
        }[kind]
        return p / p.sum(), q / q.sum()

    return (lambda prefix: laws(prefix)[0]), (lambda prefix: laws(prefix)[1])


def error(law, p, length):
    """The largest error in one text's probability, when the target completes what was emitted."""

    def probability(text, start):
        return math.prod(p(text[:i])[text[i]] for i in range(start, length))

    cut = outcomes_cut(law, length)
    return max(
        abs(
            sum(cut.get(text[:n], 0) * probability(text, n) for n in range(1, length + 1))
            - probability(text, 0)
        )
        for text in itertools.product(range(SIZE), repeat=length)
    )


def outcomes_cut(law, length):
    cut = {}
    for emitted, probability in law.items():
        cut[emitted[:length]] = cut.get(emitted[:length], 0) + probability
    return cut


def chain_error(kind, seed, drafts, sampled, laws=Laws, greedy_drafter=False):
    p, q = models(kind, seed)

    def step(luck):
        text = ()
        for _ in range(drafts):
            text += (int(q(text).argmax()) if greedy_drafter else luck.choose(q(text)),)
        p_rows, q_rows = ([law(text[:n]) for n in range(drafts + 1)] for law in (p, q))
        parents = list(range(-1, drafts))
        return laws(luck, [0, *text], parents, p_rows, q_rows if sampled else None).walk()

    return error(outcomes(step), p, drafts + 1)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("drafts", [0, 1, 3])
@pytest.mark.parametrize("sampled", [False, True])
def test_chains_are_exact(kind, drafts, sampled):
    assert max(chain_error(kind, seed, drafts, sampled) for seed in range(3)) < 1e-12


class RedrawsFromP(Laws):
    def residual(self, node, tau):
        return super().residual(node, 0)


class SharesOneCoin(Laws):
    def accepts(self, node, child, bound):
        return self.luck.below("shared", bound)


@pytest.mark.parametrize(
    "wrong", [{"laws": RedrawsFromP}, {"laws": SharesOneCoin}, {"greedy_drafter": True}]
)
def test_wrong_rules_are_caught(wrong):
    assert max(chain_error("dense", seed, 3, True, **wrong) for seed in range(3)) > 0.01


class FixedCoin(Luck):
    def __init__(self, value):
        super().__init__([])
        self.value = value

    def below(self, name, bound):
        return self.value < bound


@pytest.mark.parametrize(
    ("p", "q", "coin", "emitted"),
    [
        ([0, 1, 0, 0], [1, 0, 0, 0], 0.0, (1,)),  # no coin accepts the impossible
        ([0.5, 0.5, 0, 0], [0.5, 0.5, 0, 0], 1 - 2**-53, (0, 0)),
        ([0, 1, 0, 0], [0, 0, 1, 0], 0.0, (1,)),  # 0 / 0
        ([0.4995, 0.4995, 0, 0], [0.5, 0.5, 0, 0], 0.9999, (0,)),  # an empty residual
    ],
)
def test_extreme_coins(p, q, coin, emitted):
    assert Laws(FixedCoin(coin), [0, 0], [-1, 0], [p, p], [q]).walk() == emitted


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [
        (0, [0] * 4, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        (2**64 - 1, [2**32 - 1] * 4, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    ],
)
def test_philox_gives_its_published_answers(key, counter, expected):
    words = (ctypes.c_uint32 * 4)(*counter)
    native.library("exact_walk.cc").philox_words(ctypes.c_uint64(key), words)
    assert list(words) == expected
