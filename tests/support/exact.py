"""Runs the C++ walk under scripted luck, and enumerates everything that can happen."""

import ctypes
from collections import defaultdict
from ctypes import CFUNCTYPE, c_double, c_int

import numpy as np

import native
from helpers import DRAFTINGS


class Luck:
    """Takes the choices in `script`, then always the first, and notes the ones not taken."""

    def __init__(self, script):
        self.script, self.taken, self.forks, self.probability = script, [], [], 1.0
        self.coins = defaultdict(lambda: (0.0, 1.0))

    def choose(self, weights):
        possible = [i for i, weight in enumerate(weights) if weight > 0]
        if len(self.taken) < len(self.script):
            choice = self.script[len(self.taken)]
        else:
            choice = possible[0]
            self.forks += [[*self.taken, other] for other in possible[1:]]
        self.taken.append(choice)
        self.probability *= weights[choice] / sum(weights)
        return choice

    def below(self, name, bound):
        """Compare the uniform coin `name`, which keeps its value if it is asked again."""
        low, high = self.coins[name]
        bound = min(max(bound, low), high)
        is_below = self.choose([bound - low, high - bound]) == 0
        self.coins[name] = (low, bound) if is_below else (bound, high)
        return is_below


def outcomes(experiment):
    """The exact law of `experiment(luck)`."""
    law, scripts = defaultdict(float), [[]]
    while scripts:
        luck = Luck(scripts.pop())
        outcome = experiment(luck)
        law[outcome] += luck.probability
        scripts += luck.forks
    return law


class Callbacks(ctypes.Structure):
    _fields_ = [
        ("open", CFUNCTYPE(c_int, c_int)),
        ("p", CFUNCTYPE(c_double, c_int, c_int)),
        ("q", CFUNCTYPE(c_double, c_int, c_int)),
        ("residual", CFUNCTYPE(c_double, c_int, c_double, c_double, c_int, c_int)),
        ("q_without", CFUNCTYPE(c_double, c_int, c_int, c_int)),
        ("accepts", CFUNCTYPE(c_int, c_int, c_int, c_double)),
        ("stops", CFUNCTYPE(c_int, c_int, c_double)),
        ("typical_bound", CFUNCTYPE(c_double, c_int)),
        ("coin", CFUNCTYPE(c_double, c_int, c_int)),
    ]


TO_BE_DRAWN = 1 << 20


class Distributions:
    """What rules/walk.h asks for. Tests break one method at a time to get wrong rules."""

    def __init__(self, luck, tokens, parents, p_rows, q_rows, drafting, rule, offset=0):
        self.luck, self.tokens, self.parents, self.offset = luck, tokens, parents, offset
        self.p_rows, self.q_rows = np.array(p_rows, float), np.array(q_rows, float)
        self.drafting, self.rule = drafting, rule
        self.left = {}
        self.rows = len(tokens)  # the nodes after these are cut off, as by `cu_rows`
        self.ahead = 0  # so many nodes after the root are opened ahead of the walk

    def without(self, row, node, begin, end):
        row = row.copy()
        row[[self.tokens[n] for n in range(begin, end) if self.parents[n] == node]] = 0
        return row

    def open(self, node):
        if self.drafting is None:
            return self.luck.choose(self.p_rows[node])
        self.left[node] = self.p_rows[node]
        return -1 if node in self.parents[: self.rows] else TO_BE_DRAWN

    def p(self, node, child):
        return self.p_rows[node, self.tokens[child]]

    def q(self, node, child):
        return self.q_rows[node, self.tokens[child]]

    def residual(self, node, w, tau, begin, end):
        left = np.maximum(w * self.p_rows[node] - tau * self.q_rows[node], 0)
        self.left[node] = self.without(left, node, begin, end)
        return self.left[node].sum()

    def q_without(self, node, begin, end):
        return self.without(self.q_rows[node], node, begin, end).sum()

    def accepts(self, node, child, bound):
        return self.luck.below(("accept", self.offset, child), bound)

    def coin(self, node, child):
        """Narrow the child's coin down, most finely around its bound, and return a value for it."""
        ratio = self.p(node, child) / self.q(node, child)
        for factor in (0.99, 1, 1.001):
            self.accepts(node, child, ratio * factor)
        return sum(self.luck.coins["accept", self.offset, child]) / 2

    def stops(self, node, bound):
        return self.luck.below(("stop", self.offset, node), bound)

    def typical_bound(self, node):
        p = self.p_rows[node][self.p_rows[node] > 0]
        return min(0.09, 0.3 * np.exp(p @ np.log(p)))

    def walk(self):
        """Return the emitted tokens."""
        callbacks = Callbacks(*(kind(getattr(self, name)) for name, kind in Callbacks._fields_))
        size = len(self.tokens)
        tokens, parents = (c_int * size)(*self.tokens), (c_int * size)(*self.parents)
        path = (c_int * (size + 1))()
        depth = native.library("exact_walk.cc").walk(
            *(ctypes.byref(callbacks), size, self.rows, min(self.ahead, self.rows - 1)),
            *(tokens, parents),
            list(self.parents) == list(range(-1, size - 1)),
            [None, *DRAFTINGS].index(self.drafting),
            ["token", "block", "typical"].index(self.rule),
            path,
        )
        last = path[depth + 1]
        if last == TO_BE_DRAWN:
            last = self.luck.choose(self.left[path[depth]])
        return (*(self.tokens[node] for node in path[1 : depth + 1]), last)
