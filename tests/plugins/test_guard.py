"""The checks that the plugins share, on made-up engines. The engines' own tests use real ones."""

import ast
import copy
import dataclasses
import logging
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oracle
from helpers import ROOT, draw
from specdec_jit._plugins.core import guard
from specdec_jit._plugins.core.engine import Unsupported
from specdec_jit._plugins.core.trial import OUTPUT, PROMPT, Outcome, Trial

LOG = logging.getLogger("engine")

leaves = st.none() | st.integers(0, 3) | st.text("ab", max_size=1)
arrays = st.lists(st.integers(0, 1), max_size=2)
values = st.recursive(
    leaves | arrays.map(np.array) | arrays.map(torch.tensor),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from("xy"), inner).map(lambda own: SimpleNamespace(**own))
    ),
    max_leaves=4,
)


@given(values, values)
def test_values_are_the_same_if_they_print_alike(a, b):
    def shown(x):
        if isinstance(x, SimpleNamespace):
            return {name: shown(own) for name, own in vars(x).items()}
        return list(map(shown, x)) if isinstance(x, list) else repr(x)

    assert guard.is_same(a, copy.deepcopy(a))
    assert guard.is_same(a, b) == (shown(a) == shown(b))


@given(count=st.integers(0, 5), hint=st.sampled_from([None, 0]), more=st.booleans())
def test_a_call_is_read_unless_it_uses_what_is_unknown(count, hint, more):
    def sample(logits, batch, q=None, hint=None, *rest, **others): ...

    every = {"logits": 1, "batch": 2, "q": 3, "hint": hint}
    args, keywords = (*every.values(), 5)[:count], dict(list(every.items())[count:])
    keywords |= {"unheard_of": None} if more else {}
    given = guard.Parameters(LOG, sample, "logits batch q").read(args, keywords)
    assert given == (every if hint is None and count < 5 and not more else None)


def test_a_field_is_used_once_it_leaves_what_its_factory_makes():
    fields = [("known", int), ("hints", list, dataclasses.field(default_factory=list))]
    record = dataclasses.make_dataclass("Record", fields)
    unknowns = guard.Unknowns.of(LOG, record, "known")
    assert not unknowns.are_set_in(record(1)) and unknowns.are_set_in(record(1, [2]))


def test_a_default_configuration_keeps_only_what_is_named_or_has_no_default():
    inner = dataclasses.make_dataclass("Inner", [("size", int), ("scale", float, None)])
    outer = dataclasses.make_dataclass("Outer", [("inner", inner), ("a", int, 0), ("b", int, 0)])
    config = outer(inner(7, 0.5), 1, 2)
    assert guard.at_defaults(config, ["b"]) == outer(inner(7), 0, 2)
    assert config == outer(inner(7, 0.5), 1, 2)


def reference(step, convention="vllm", heat=1.0, ties_go_up=False):
    """An engine that takes one step with no drafts, in the oracle's way."""
    tokens = []
    for row, own in zip(step.logits[:, 0], step.settings, strict=True):
        biases = own.get("logit_bias", {})
        edits = own | {"bias_ids": [*biases], "bias_values": [*biases.values()], "min_tokens": 0}
        row = oracle.edited(row, (), PROMPT, OUTPUT, convention, **edits)
        filters = {name: own[name] for name in own.keys() & {"top_k", "top_p", "min_p"}}
        row += torch.arange(len(row)) * 1e-6 * ties_go_up
        tokens.append(draw(oracle.law(row, own["temperature"] * heat, **filters)[None]))
    return Outcome(torch.stack(tokens))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({}, None),
        ({"convention": "sglang"}, "greedy tokens .*repetition"),
        ({"ties_go_up": True}, "greedy tokens"),
        ({"heat": 0.6}, "another distribution"),
    ],
)
def test_the_trial_passes_only_the_same_rule(change, reason):
    trial = Trial(lambda step: [(reference(step), reference(step, **change))], torch.empty(16))
    if reason is None:
        return trial.compare(0, False)
    with pytest.raises(Unsupported, match=reason):
        trial.compare(0, False)


def test_only_a_port_names_its_engines_modules():
    for path in (ROOT / "specdec_jit/_plugins").rglob("*.py"):
        tree = ast.parse(path.read_text())
        imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
        names = {getattr(node, "module", None) or node.names[0].name for node in imports}
        assert not {name.split(".")[0] for name in names} & {"vllm", "sglang"}, path
        assert "port" in path.parts or "pkgutil" not in names, path
