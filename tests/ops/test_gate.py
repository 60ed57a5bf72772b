"""Only plain memory reaches a kernel, and outputs share it with nothing."""

import dataclasses
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import odd_sweep
import specdec_jit as s
from helpers import ROOT, chains, environment, fields
from odd_values import EQUAL, UNUSABLE, freed, one_rank, shifted
from public_calls import ints, public_calls
from specdec_jit.compat import flashinfer, sglang, tensorrt_llm, tokenspeed, vllm


def test_odd_values_in_every_argument_of_every_function(device):
    command = [sys.executable, ROOT / "tests/support/odd_sweep.py", device.type]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    trials = done.stdout.splitlines()
    assert done.returncode == 0, (trials[-1:], done.stderr[-2000:])
    assert [line for line in done.stderr.splitlines() if line.startswith("FAULT")] == []
    assert len(trials) > 10_000


def test_the_sweep_leaves_out_no_function():
    modules = s, flashinfer, sglang, tensorrt_llm, tokenspeed, vllm
    public = {getattr(module, name) for module in modules for name in module.__all__}
    functions = {thing for thing in public if not isinstance(thing, type)}
    assert functions - {s.warm_up} <= {function for function, _ in public_calls()}


@pytest.mark.parametrize(
    ("function", "fault"),
    [
        (lambda x: torch.from_dlpack(x.__dlpack__()), "differs silently"),
        (lambda x: x.numpy(), "refused"),
    ],
)
def test_the_sweep_catches_a_function_that_mistakes_a_negated_view(function, fault):
    x = torch.ones(3)
    trial = "negated", EQUAL["a negated view"](x), x, True
    assert odd_sweep.fault_of(function, {"x": x}, ("x",), x, trial).startswith(fault)


@pytest.mark.parametrize("form", EQUAL)
def test_a_wrapped_bitmask_is_obeyed(device, form):
    mask = EQUAL[form](ints(50, 1) + 1)
    assert s.sample(torch.zeros(50, 32), token_bitmask=mask).tolist() == [0] * 50


def test_a_collective_is_waited_for(device):
    logits = EQUAL["a collective's result"](torch.eye(4))
    assert s.sample(logits, temperature=0).tolist() == [0, 1, 2, 3] and logits.completed


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("form", "words"),
    [
        ("a DTensor", "a DTensor"),
        ("fake", "a FakeTensor"),
        ("meta", "on meta"),
        ("sparse", "sparse_coo"),
        ("freed", "no memory"),
        ("freed at an offset", "no memory"),
        ("a list", "got list"),
    ],
)
def test_the_error_says_what_is_odd(device, form, words):
    with one_rank(), pytest.raises(TypeError, match=f"token_bitmask .*{words}"):
        s.sample(torch.zeros(2, 32), token_bitmask=UNUSABLE[form](ints(2, 1)))


def test_complex_logits(device):
    with pytest.raises(TypeError, match=r"logits must be float32.*complex64"):
        s.softmax(torch.zeros(2, 8, dtype=torch.complex64))


def test_vmap_is_refused(device):
    with pytest.raises(TypeError, match=r"logits .*torch\.func"):
        torch.vmap(s.softmax)(torch.zeros(2, 8))


def test_a_tensor_freed_after_it_was_bound(device):
    top_k = shifted(ints(2))
    sampling = s.Sampling(top_k=top_k)
    s.sample(torch.zeros(2, 8), sampling=sampling)
    freed(top_k)
    with pytest.raises(TypeError, match=r"top_k .*no memory"):
        s.sample(torch.zeros(2, 8), sampling=sampling)


def test_a_numpy_array_serves_on_the_cpu():
    logits, heat = torch.randn(2, 8), np.array([0.5, 2.0])
    assert torch.equal(s.softmax(logits, heat[::-1]), s.softmax(logits, torch.tensor([2.0, 0.5])))


def test_an_int_too_large_is_named(device):
    with pytest.raises(TypeError, match=r"start .*more than 64 bits"):
        s.tree_positions(torch.tensor([-1]), 2**70)


def written_by(function, arguments):
    """The names of the tensors whose version the call raises, and of those that it changes."""
    tensors = {}
    for place, value in odd_sweep.places(function, arguments):
        if torch.is_tensor(value):
            tensors[place] = value, value._version, value.clone()
    function(**arguments)
    bumped = {place for place, (now, version, _) in tensors.items() if now._version > version}
    return bumped, {place for place, (now, _, old) in tensors.items() if not now.equal(old)}


def test_whatever_is_written_has_its_version_raised(device):
    everything = set()
    for function, arguments in public_calls():
        arguments = {name: odd_sweep.copied(value) for name, value in arguments.items()}
        if isinstance(out := arguments.get("out"), s.VerifyResult):
            for tensor in filter(torch.is_tensor, vars(out).values()):
                tensor.fill_(-9)
        bumped, changed = written_by(function, arguments)
        assert bumped == changed, function
        everything |= {place[0] for place in bumped}
    assert everything >= {"out", "predicts", "draft_probs", "draft_tokens_buffer", "status"}


def test_backward_notices_that_a_saved_tensor_was_overwritten(device):
    weights, saved = torch.ones(2, 8, requires_grad=True), torch.rand(2, 8)
    loss = (weights * saved).sum()
    s.softmax(torch.zeros(2, 8), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_outputs_made_in_inference_mode(device):
    with torch.inference_mode():
        out = torch.empty(2, 8)
        assert s.softmax(torch.zeros(2, 8), out=out).eq(0.125).all()


def test_no_output_may_overlap_another_argument(device):
    refusals = 0
    for function, arguments in public_calls():
        arguments = {name: odd_sweep.copied(value) for name, value in arguments.items()}
        tensors = {p: v for p, v in odd_sweep.places(function, arguments) if torch.is_tensor(v)}
        for place in written_by(function, arguments)[0]:
            # TensorRT-LLM's adapter has finished with these by the time that it writes `status`.
            done = "rand_validation", "draft_tokens", "draft_lens", "paths"
            spared = [(name,) for name in done] if place == ("status",) else []
            for other in tensors.keys() - {place, *spared}:
                own, memory = tensors[place], tensors[other].flatten().view(torch.uint8)
                if memory.numel() < own.nbytes:
                    continue
                alias = memory[: own.nbytes].view(own.dtype).view(own.shape)
                with pytest.raises(
                    ValueError, match=f"{other[-1]} overlaps|overlaps .*{other[-1]}"
                ):
                    function(**odd_sweep.replaced(arguments, place, alias))
                refusals += 1
    assert refusals > 200


def test_outputs_may_be_the_columns_of_one_buffer(device):
    arguments, buffer = chains(5, 3, 10), ints(5, 9)
    arguments["draft_tokens"] = buffer[:, 6:].copy_(arguments["draft_tokens"])
    out = s.VerifyResult(buffer[:, 1:5], buffer[:, 0], buffer[:, 5])
    assert fields(s.verify_chain(**arguments, out=out)) == fields(s.verify_chain(**arguments))
    with pytest.raises(ValueError, match=r"out\.status overlaps out\.tokens"):
        s.verify_chain(**arguments, out=dataclasses.replace(out, status=buffer[:, 4]))


def bytes_of(tensor):
    places = torch.arange(4096).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return (places[..., None] * tensor.itemsize + torch.arange(tensor.itemsize)).flatten().tolist()


@settings(max_examples=500)
@given(st.data())
def test_overlap_is_judged_exactly(data):
    def view(dtype, shape, last):
        strides = [*(data.draw(st.integers(0, 24)) for _ in shape[1:]), last]
        return memory.view(dtype).as_strided(shape, strides, data.draw(st.integers(0, 30)))

    memory, shape = (
        torch.zeros(2048),
        data.draw(st.lists(st.integers(1, 4), min_size=1, max_size=3)),
    )
    logits = view(torch.bfloat16, shape, data.draw(st.integers(0, 9)))
    out = view(torch.float32, shape, 1)
    written = bytes_of(out)
    if len(set(written)) < len(written):
        words = "out is an expanded view, or has other elements that share memory"
    elif set(written) & set(bytes_of(logits)):
        words = "out overlaps logits"
    else:
        assert torch.allclose(s.softmax(logits, out=out), torch.tensor(1 / shape[-1]))
        return
    with pytest.raises(ValueError, match=words):
        s.softmax(logits, out=out)
