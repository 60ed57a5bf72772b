"""Every op passes through torch.compile as one graph, and through torch's other tracers."""

import copy

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import specdec_jit as s
from helpers import chains, fields, links_of, mixed_filters, paths_of, trees
from peer_inputs import adapter_inputs, call_every_adapter
from specdec_jit.compat.tensorrt_llm import eagle_sample_and_accept_draft_tokens


def chain_step(arguments):
    logits = arguments["target_logits"] * 2
    result = s.verify_chain(
        **arguments | {"target_logits": logits}, rule="block", logprobs=True, max_tokens=3
    )
    return (
        result,
        s.softmax(logits, 0.5),
        s.sample(logits[:, 0], top_k=5, seed=3, offset=len(logits)),
    )


def tree_step(arguments, paths, links):
    logits, tokens, parents = (arguments[name] for name in ("target_logits", "tokens", "parents"))
    result = s.verify_tree(**arguments)
    nodes = torch.arange(5, device=logits.device)
    children = s.draw_children(
        logits, nodes, 2, drafting="mixed", seed=arguments["seed"], offset=0, temperature=1.0
    )
    buffer = torch.zeros_like(tokens)
    layer = [torch.tensor(x, device=logits.device) for x in ([1, 0], [2, 1], [1, 4])]
    lens = tokens[:, 0] * 0 + 4
    return (
        *(result, children, s.extract_draft_tokens(children, buffer, *layer, 0), buffer),
        *(s.tree_mask(parents), s.tree_positions(parents, arguments["offset"])),
        *s.compaction(result.nodes, 7),
        *(s.parents_from_paths(paths, 5), s.parents_from_links(*links)),
        *eagle_sample_and_accept_draft_tokens(
            logits.flatten(0, 1), tokens[:, 1:], lens, None, None, paths
        ),
    )


def values_of(outputs):
    return [fields(x) if isinstance(x, s.VerifyResult) else x.tolist() for x in outputs]


STEPS = [chain_step, tree_step, call_every_adapter]


def inputs_for(step, batch):
    if step is call_every_adapter:
        return adapter_inputs(batch, 40)
    if step is chain_step:
        return [chains(batch, 3, 40) | mixed_filters(batch)]
    parents = torch.tensor([-1, 0, 0, 1, 2])
    paths = paths_of(parents, 3).repeat(batch, 1, 1)
    return [trees(batch, parents, 40, drafting="mixed"), paths, links_of(parents)]


@pytest.mark.parametrize("step", STEPS)
def test_one_graph_serves_every_batch_size(device, step):
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(step, fullgraph=True, backend=counter)
    for batch in (6, 7, 11, 30):  # the second call makes the batch size dynamic
        inputs = inputs_for(step, batch)
        expected = values_of(step(*copy.deepcopy(inputs)))
        assert values_of(compiled(*inputs)) == expected
    assert counter.frame_count == 2


def test_unseeded_draws_are_fresh_and_out_is_written(device):
    torch._dynamo.reset()
    logits, tokens = torch.zeros(20, 2, 1000), torch.zeros(20, 1).int()
    out = s.verify_chain(logits, tokens)
    compiled = torch.compile(lambda: s.verify_chain(logits, tokens, out=out), fullgraph=True)
    drawn = []
    for _ in range(3):
        drawn.append(tuple(out.tokens[:, 0].tolist()))
        compiled()
    assert len(set(drawn)) == 3


def settings_step(logits, temperature, top_k, seed):
    tokens = logits[:, :-1].argmax(-1)
    settings = {
        "temperature": temperature,
        "top_k": top_k,
        "top_p": temperature,
        "seed": seed,
        "offset": 0,
    }
    return (
        s.softmax(logits, temperature),
        s.verify_chain(logits, tokens, logits[:, 1:], **settings).tokens,
        s.sample(logits[:, 0], sampling=s.Sampling(**settings)),
    )


@pytest.mark.parametrize(
    ("real", "whole"), [(float, int), (np.float64, np.int64), (np.float32, np.int32)]
)
def test_one_graph_serves_every_value_of_a_setting(device, real, whole):
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(settings_step, fullgraph=True, dynamic=True, backend=counter)
    logits, compiles = torch.randn(5, 3, 40), set()
    for n in range(2, 14):
        settings = real(n / 14), whole(n), whole(n + 50)
        with torch.device("cpu"):  # torch.compile puts numpy's values on the default device
            got = compiled(logits, *settings)
        assert values_of(got) == values_of(settings_step(logits, *settings))
        compiles.add(counter.frame_count)
    assert len(compiles) == 1


def test_numpy_scalars_as_sizes_and_thresholds(device):
    def step(logits, count, threshold):
        children = s.draw_children(
            logits, torch.arange(3, device=logits.device), count, drafting=None
        )
        typical = {"rule": "typical", "typical_threshold": threshold, "seed": 1, "offset": 0}
        return children, s.verify_chain(logits, children[:, :2, 1], **typical)

    torch._dynamo.reset()
    compiled, logits = torch.compile(step, fullgraph=True), torch.randn(9, 3, 12)
    for count, threshold in (2, 0.0), (3, 0.2):
        with torch.device("cpu"):  # torch.compile puts numpy's values on the default device
            got = compiled(logits, np.int64(count), np.float64(threshold))
        assert values_of(got) == values_of(step(logits, count, threshold))


def test_a_list_is_called_a_list(device):
    torch._dynamo.reset()
    compiled = torch.compile(lambda logits: s.softmax(logits, [1.0, 2.0]), fullgraph=True)
    with pytest.raises(TypeError, match="temperature must be a number or a tensor, got list"):
        compiled(torch.zeros(2, 8))


@pytest.mark.parametrize(
    "how", [{}, {"tracing_mode": "fake"}, {"tracing_mode": "symbolic"}, {"pre_dispatch": True}]
)
def test_make_fx_records_the_launches(device, how):
    def step(logits, seed):
        seeded = s.sample(logits, sampling=s.Sampling(seed=seed, offset=0))
        return s.softmax(logits) * 1, seeded + 1, s.sample(logits * 0) + 1

    traced, later = ((torch.randn(9, 500), torch.randint(99, (9,))) for _ in range(2))
    graph = make_fx(step, **how)(*traced)
    assert values_of(graph(*later)[:2]) == values_of(step(*later)[:2])
    assert not torch.equal(graph(*later)[2], graph(*later)[2])


def test_fake_tensors_give_the_shapes_within_their_mode():
    with FakeTensorMode():
        result = s.verify_chain(torch.empty(2, 4, 10), torch.empty(2, 3, dtype=torch.int64))
    assert isinstance(result.tokens, FakeTensor) and result.tokens.shape == (2, 4)


@pytest.mark.filterwarnings("ignore")
def test_jit_trace_is_refused(device):
    with pytest.raises(RuntimeError, match=r"torch\.jit\.trace cannot record"):
        torch.jit.trace(lambda logits: s.softmax(logits) * 1, torch.randn(2, 8))


@pytest.mark.parametrize("step", STEPS)
def test_opcheck_passes_on_every_launch(device, step, monkeypatch):
    calls, operator = [], torch.ops.specdec_jit.launch.default

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is operator:
                calls.append(args)
            return function(*args, **kwargs or {})

    inputs = inputs_for(step, 3)
    with monkeypatch.context() as patch, Recorder():
        patch.setattr(torch.compiler, "is_compiling", lambda: True)
        step(*inputs)
    assert len(calls) >= 3
    for call in calls:
        own = [[x.clone() for x in tensors] for tensors in call[3:5]]
        torch.library.opcheck(operator, (*call[:3], *own, *call[5:]))
