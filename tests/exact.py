"""Runs the C++ walk under scripted luck, and enumerates everything that can happen."""

import ctypes
from collections import defaultdict
from ctypes import CFUNCTYPE, c_double, c_int

import numpy as np

import native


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
        ("residual", CFUNCTYPE(c_int, c_int, c_double)),
        ("accepts", CFUNCTYPE(c_int, c_int, c_int, c_double)),
    ]


class Laws:
    """What rules/walk.h asks for. Tests break one method at a time to get wrong rules."""

    def __init__(self, luck, tokens, parents, p_rows, q_rows=None):
        self.luck, self.tokens, self.parents = luck, tokens, parents
        self.p_rows, self.q_rows = p_rows, q_rows

    def open(self, node):
        has_sampled_child = self.q_rows is not None and node in self.parents
        return -1 if has_sampled_child else self.luck.choose(self.p_rows[node])

    def p(self, node, child):
        return self.p_rows[node][self.tokens[child]]

    def q(self, node, child):
        return self.q_rows[node][self.tokens[child]]

    def residual(self, node, tau):
        left = np.maximum(np.array(self.p_rows[node]) - tau * np.array(self.q_rows[node]), 0)
        return self.luck.choose(left) if left.any() else -1

    def accepts(self, node, child, bound):
        return self.luck.below(("accept", child), bound)

    def walk(self):
        """Return the emitted tokens."""
        callbacks = Callbacks(*(kind(getattr(self, name)) for name, kind in Callbacks._fields_))
        size = len(self.tokens)
        tokens, parents = (c_int * size)(*self.tokens), (c_int * size)(*self.parents)
        path = (c_int * (size + 1))()
        depth = native.library("exact_walk.cc").walk(
            ctypes.byref(callbacks), size, tokens, parents, self.q_rows is not None, path
        )
        return (*(self.tokens[node] for node in path[1 : depth + 1]), path[depth + 1])
