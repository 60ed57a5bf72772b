"""The rule code is exact: the law of whole texts, by enumeration, to 1e-12."""

import ctypes
import functools
import itertools
import math

import numpy as np
import pytest

import native
from exact import Distributions, Luck, outcomes
from helpers import DRAFTINGS

SIZE = 3
KINDS = ["dense", "zeros", "equal", "one-hot p", "one-hot q", "disjoint"]
SHAPES = {
    "root": [-1],
    "chain": [-1, 0, 1, 2],
    "fan": [-1, 0, 0, 0],
    "binary": [-1, 0, 0, 1, 1, 2, 2],
    "uneven": [-1, 0, 1, 0, 1, 0, 3],
}


def models(kind, seed):
    """Return the target's and the drafter's laws, as functions of the prefix."""

    @functools.cache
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


def draw_children(luck, q, count, drafting):
    likeliest = [int(token) for token in np.argsort(-q, kind="stable")]
    if drafting is None:
        return likeliest[:count]
    if drafting == "with_replacement":
        return [luck.choose(q) for _ in range(count)]
    fixed = likeliest[: count - 1] if drafting == "mixed" else []
    drawn = []
    while len(drawn + fixed) < count:
        free = [token for token in range(SIZE) if token not in drawn + fixed]
        drawn.append(free[luck.choose(q[free]) if q[free].any() else 0])
    return drawn + fixed


def tree_error(
    kind, seed, shape, drafting, rule, laws=Distributions, drafter=draw_children, steps=1
):
    """`drafting` is what the walk is told. A wrong `drafter` does something else.

    `kind` may also be the laws of the target, of the drafter, and of what the walk is given for q.
    """
    p, q, *told = models(kind, seed) if isinstance(kind, str) else kind
    parents = SHAPES.get(shape) if isinstance(shape, str) else shape

    def step(luck, before):
        texts = {0: before}
        for node in sorted(set(parents[1:])):
            children = [n for n, parent in enumerate(parents) if parent == node]
            drawn = drafter(luck, q(texts[node]), len(children), drafting)
            texts |= {n: (*texts[node], x) for n, x in zip(children, drawn, strict=True)}
        texts = [texts[n] for n in range(len(parents))]
        tokens = [0, *(text[-1] for text in texts[1:])]
        rows = list(map(p, texts)), list(map(*told or [q], texts))
        return before + laws(luck, tokens, parents, *rows, drafting, rule, len(before)).walk()

    law = outcomes(
        lambda luck: functools.reduce(lambda text, _: step(luck, text), range(steps), ())
    )
    return error(law, p, min(max(map(len, law)), 4))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("drafting", [None, *DRAFTINGS])
@pytest.mark.parametrize("rule", ["token", "block"])
def test_every_lossless_rule_is_exact(kind, shape, drafting, rule):
    assert max(tree_error(kind, seed, shape, drafting, rule) for seed in range(2)) < 1e-12


@pytest.mark.parametrize("drafting", [None, *DRAFTINGS])
@pytest.mark.parametrize("rule", ["token", "block"])
def test_two_steps_are_exact(drafting, rule):
    assert tree_error("dense", 0, [-1, 0, 0, 1], drafting, rule, steps=2) < 1e-12


def distributions_with(base=Distributions, **attributes):
    def make(*arguments):
        laws = base(*arguments)
        vars(laws).update(attributes)
        return laws

    return make


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("ahead", [1, 2, 4])
@pytest.mark.parametrize(
    ("shape", "drafting", "rule"),
    [
        ("chain", None, "token"),
        ("chain", "with_replacement", "token"),
        ([-1, 0, 1], "with_replacement", "block"),
        ("uneven", None, "token"),
        ([-1, 0, 0, 1], "mixed", "token"),
    ],
)
def test_leaping_over_nodes_opened_ahead_is_exact(kind, ahead, shape, drafting, rule):
    assert tree_error(kind, 0, shape, drafting, rule, distributions_with(ahead=ahead)) < 1e-12


@pytest.mark.parametrize("rows", range(1, 7))
@pytest.mark.parametrize("drafting", [None, *DRAFTINGS])
@pytest.mark.parametrize("rule", ["token", "block"])
def test_a_tree_that_is_cut_short_is_exact(rows, drafting, rule):
    assert tree_error("dense", 0, "uneven", drafting, rule, distributions_with(rows=rows)) < 1e-12


class LeapsOnALowerCoin(Distributions):
    """Only the leap reads this value, so the error shows that it ran."""

    def coin(self, node, child):
        return super().coin(node, child) * 0.99


class RedrawsFromP(Distributions):
    def residual(self, node, w, tau, begin, end):
        return super().residual(node, w, 0, begin, end)


class SharesOneCoin(Distributions):
    def accepts(self, node, child, bound):
        return self.luck.below("shared", bound)

    def stops(self, node, bound):
        return self.luck.below("shared", bound)


class KeysCoinsByPosition(Distributions):
    def accepts(self, node, child, bound):
        return self.luck.below(self.offset + child, bound)

    def stops(self, node, bound):
        return self.luck.below(self.offset + node, bound)


class RedrawsWithoutTheWeight(Distributions):
    def residual(self, node, w, tau, begin, end):
        mass = super().residual(node, w, tau, begin, end)
        super().residual(node, 1, tau, begin, end)
        return mass


class KeepsTheWeightAfterAFailure(Distributions):
    def residual(self, node, w, tau, begin, end):
        return super().residual(node, w, tau, begin, end) and w


class ClipsOnlyAtTheEnd(Distributions):
    """For chains: the leaf is accepted with the whole product of ratios."""

    def accepts(self, node, child, bound):
        ratios = [self.p(n, n + 1) / self.q(n, n + 1) for n in range(child)]
        return super().accepts(node, child, math.prod(ratios))


def takes_the_top(luck, q, count, drafting):
    return draw_children(luck, q, count, None)


def sorts_by_q(luck, q, count, drafting):
    return sorted(draw_children(luck, q, count, drafting), key=lambda token: -q[token])


def prunes_by_q(luck, q, count, drafting):
    drawn = draw_children(luck, q, count + 1, drafting)
    drawn.remove(min(drawn, key=lambda token: q[token]))
    return drawn


def never_repeats(luck, q, count, drafting):
    return draw_children(luck, q, count, "without_replacement")


@pytest.mark.parametrize(
    ("shape", "drafting", "rule", "wrong"),
    [
        ("chain", "with_replacement", "token", {"laws": RedrawsFromP}),
        ("chain", "with_replacement", "token", {"laws": SharesOneCoin}),
        ("chain", "with_replacement", "block", {"laws": SharesOneCoin}),
        ("chain", "with_replacement", "block", {"laws": RedrawsWithoutTheWeight}),
        ("chain", "with_replacement", "block", {"laws": ClipsOnlyAtTheEnd}),
        ([-1, 0, 1], "with_replacement", "block", {"laws": KeysCoinsByPosition, "steps": 2}),
        ("binary", "without_replacement", "block", {"laws": KeepsTheWeightAfterAFailure}),
        ("binary", "with_replacement", "token", {"drafter": takes_the_top}),
        ("binary", "without_replacement", "token", {"drafter": sorts_by_q}),
        ("binary", "without_replacement", "token", {"drafter": prunes_by_q}),
        ("binary", "with_replacement", "token", {"drafter": never_repeats}),
        ("binary", None, "typical", {}),
        (
            "chain",
            "with_replacement",
            "token",
            {"laws": distributions_with(LeapsOnALowerCoin, ahead=3)},
        ),
    ],
)
def test_wrong_rules_are_caught(shape, drafting, rule, wrong):
    errors = (tree_error("dense", seed, shape, drafting, rule, **wrong) for seed in range(8))
    assert any(error > 1e-4 for error in errors)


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
@pytest.mark.parametrize("parents", [[-1, 0], [-1, 0, -2]], ids=["chain", "tree"])
@pytest.mark.parametrize("rule", ["token", "block"])
def test_extreme_coins(p, q, coin, emitted, parents, rule):
    rows = [p] * 3, [q] * 3
    laws = Distributions(
        FixedCoin(coin), [0] * len(parents), parents, *rows, "with_replacement", rule
    )
    assert laws.walk() == emitted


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


def test_no_two_uses_share_a_stream_of_random_numbers():
    stream_of, draft = native.library("exact_walk.cc").stream_of, 4
    few = [0, 1, 2, 3, 4, 7, 512, 1023]
    uses = [
        (purpose, node, child, turn, is_spare)
        for purpose in range(draft + 1)
        for node, child in itertools.product(few, few if purpose == draft else [0])
        for turn, is_spare in itertools.product(range(-1, 8), (0, 1))
    ]
    assert len({stream_of(*use) for use in uses}) == len(uses)
