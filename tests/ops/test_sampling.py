"""`Sampling` holds the keywords' settings, and never a stale value."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import NAN, bound, chains, fields, mixed_filters, random_parents, trees
from specdec_jit import Sampling, sample, verify_chain, verify_tree
from specdec_jit._launch import abi

NAMES = [field.name for field in dataclasses.fields(Sampling)]


def test_the_fields_are_the_rows_of_the_kernels_table():
    assert sorted(abi.SETTINGS) == sorted(NAMES)


@given(
    is_tree=st.booleans(),
    sampled=st.booleans(),
    names=st.sets(st.sampled_from([*mixed_filters(1), "stop_tokens", "max_tokens"])),
    scalars=st.booleans(),
)
def test_it_gives_what_the_keywords_give(device, is_tree, sampled, names, scalars):
    if is_tree:
        op, call = (
            verify_tree,
            trees(9, random_parents(5), 50, drafting="mixed" if sampled else None),
        )
    else:
        op, call = verify_chain, chains(9, 3, 50, sampled=sampled)
    settings = mixed_filters(9) | {"max_tokens": torch.arange(9) % 4}
    if scalars:
        settings = {"temperature": 2.0, "top_k": 3, "top_p": 0.8, "min_p": 0.1, "max_tokens": 2}
        call |= {"seed": 2**64 - 5, "offset": 7}
    settings["stop_tokens"] = torch.randint(50, (9, 20))
    call |= {name: settings[name] for name in names}
    assert fields(op(**bound(call))) == fields(op(**call))


def test_sample_draws_a_token_whatever_the_stops(device):
    logits, settings = torch.randn(9, 50), mixed_filters(9) | {"seed": 3, "offset": 0}
    sampling = Sampling(**settings, stop_tokens=torch.arange(50), max_tokens=0)
    assert torch.equal(sample(logits, sampling=sampling), sample(logits, **settings))


def test_calls_see_updates_made_in_place(device):
    logits, top_k = torch.linspace(1, 0, 4).expand(200, 4), torch.zeros(200).int()
    sampling = Sampling(top_k=top_k)
    assert sample(logits, sampling=sampling).unique().tolist() == [0, 1, 2, 3]
    top_k.fill_(2)
    assert sample(logits, sampling=sampling).unique().tolist() == [0, 1]
    assert sample(logits, sampling=dataclasses.replace(sampling, top_k=1)).max() == 0


@pytest.mark.parametrize(
    "start", [7, torch.tensor([7, 7]), np.array(7)], ids=lambda x: type(x).__name__
)
def test_the_offset_can_be_advanced(start):
    logits, sampling = torch.zeros(2, 1000), Sampling(seed=1, offset=copy.deepcopy(start))
    for offset in range(7, 10):
        assert sample(logits, sampling=sampling).equal(sample(logits, seed=1, offset=offset))
        sampling.offset += 1


def test_a_bad_assignment_changes_nothing():
    sampling = Sampling(top_k=1)
    with pytest.raises(ValueError, match="convention must be one of"):
        sampling.convention = "vLLM"
    with pytest.raises(AttributeError, match="topk"):
        sampling.topk = 2
    assert sampling.convention == "transformers"
    assert sample(torch.linspace(1, 0, 4).expand(200, 4), sampling=sampling).max() == 0


def test_a_tensor_that_has_moved_is_found_again(device):
    logits, top_k = torch.linspace(1, 0, 4).expand(200, 4), torch.zeros(200).int()
    sampling = Sampling(top_k=top_k, seed=0, offset=0)
    assert sample(logits, sampling=sampling).max() == 3
    top_k.resize_(1 << 20).fill_(2).resize_(200)
    assert sample(logits, sampling=sampling).max() == 1
    top_k.data = torch.full((200,), 3)
    assert sample(logits, sampling=sampling).max() == 2


def test_a_tensor_that_keeps_its_address_may_change_its_shape_and_strides(device):
    logits, table = torch.linspace(1, 0, 4).expand(200, 4), torch.tensor([1, 0]).repeat(200, 1)
    top_k, stops = table.flatten()[:200], torch.tensor([3, 2, 0])
    ids, values = torch.tensor([3, 0]), torch.tensor([-1.0, -torch.inf])
    filtered, biased = Sampling(top_k=top_k), Sampling(0, bias_ids=ids, bias_values=values)
    banned = Sampling(0, stop_tokens=stops, min_tokens=1)

    def highest():
        return [sample(logits, sampling=own).max() for own in (filtered, biased, banned)]

    assert highest() == [3, 1, 1]
    top_k.data = table[:, 0]
    ids.resize_(1), values.resize_(1), stops.resize_(2)
    assert highest() == [0, 0, 0]


def test_a_copy_has_its_own_tensors():
    logits, sampling = torch.linspace(1, 0, 4).expand(200, 4), Sampling(top_k=torch.full((200,), 2))
    assert sample(logits, sampling=sampling).max() == 1
    copies = copy.deepcopy(sampling), pickle.loads(pickle.dumps(sampling))
    sampling.top_k.fill_(1)
    assert [sample(logits, sampling=each).max() for each in (sampling, *copies)] == [0, 1, 1]


def test_without_a_seed_each_call_draws_one(device):
    logits, sampling = torch.zeros(20, 1000), Sampling()
    assert not torch.equal(sample(logits, sampling=sampling), sample(logits, sampling=sampling))
    first, second = (torch.Generator(device).manual_seed(5) for _ in range(2))
    drawn = sample(logits, sampling=sampling, generator=first)
    assert torch.equal(drawn, sample(logits, generator=second))


@pytest.mark.parametrize(
    "keyword",
    [
        {"temperature": 1.0},
        {"top_k": 0},
        {"top_p": 1.0},
        {"min_p": 0.0},
        {"seed": 0},
        {"offset": 0},
        {"stop_tokens": torch.tensor([1])},
        {"max_tokens": 1},
    ],
    ids=lambda keyword: next(iter(keyword)),
)
def test_giving_both_is_an_error_even_at_the_default(keyword):
    with pytest.raises(ValueError, match=f"sampling excludes .* {next(iter(keyword))}$"):
        verify_chain(**bound(chains(2, 3, 10)), **keyword)


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({"convention": "vLLM"}, ValueError, "convention must be one of"),
        ({"temperature": NAN}, ValueError, "temperature must be finite"),
        ({"top_p": 1.5}, ValueError, "top_p must be from 0 to 1"),
        ({"temperature": [1.0, 1.0]}, TypeError, "temperature must be a number or a tensor"),
        ({"top_k": 0.5}, TypeError, "top_k must be an int"),
        ({"max_tokens": -2}, ValueError, "max_tokens must be at least 0, got -2"),
        ({"seed": 2**64}, ValueError, "seed must fit"),
        ({"min_p": torch.zeros(3)}, ValueError, r"min_p must have shape \[2\]"),
    ],
)
def test_a_bad_field_is_named(settings, error, words):
    with pytest.raises(error, match=words):
        verify_chain(**bound(chains(2, 3, 10) | settings))


def test_something_else_is_refused():
    with pytest.raises(TypeError, match=r"sampling must be a specdec_jit\.Sampling, got dict"):
        sample(torch.zeros(1, 4), sampling={"top_k": 1})


@pytest.mark.parametrize("made", ["outside", "inside"])
def test_it_passes_through_torch_compile(device, made):
    torch._dynamo.reset()
    logits, settings = torch.randn(9, 50), mixed_filters(9) | {"seed": torch.arange(9), "offset": 0}
    sampling = Sampling(**settings, convention="sglang")

    def step(logits):
        own = sampling if made == "outside" else Sampling(**settings, convention="sglang")
        return sample(logits, sampling=own)

    assert torch.equal(torch.compile(step, fullgraph=True)(logits), step(logits))
