"""What the GPU tests need from CUDA's driver and torch does not offer."""

import contextlib

import pytest
import torch

_NON_BLOCKING = _DEFAULT_STREAM = 1


def _api():
    return pytest.importorskip("cuda.bindings.driver")


def call(function, *arguments):
    error, *results = getattr(_api(), function)(*arguments)
    assert error == 0, (function, error)
    return results[0] if len(results) == 1 else results


@contextlib.contextmanager
def new_stream():
    """torch's own streams come from a small pool, and are never destroyed."""
    stream = call("cuStreamCreate", _NON_BLOCKING)
    yield torch.cuda.ExternalStream(int(stream))
    call("cuStreamDestroy", stream)


def limited_stream(processors):
    """A stream of a green context. It is kept, as torch's allocator remembers it."""
    device = call("cuDeviceGet", torch.cuda.current_device())
    kind = _api().CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    whole = call("cuDeviceGetDevResource", device, kind)
    parts = call("cuDevSmResourceSplitByCount", 1, whole, 0, processors)[0]
    part = call("cuDevResourceGenerateDesc", parts, 1)
    context = call("cuGreenCtxCreate", part, device, _DEFAULT_STREAM)
    return torch.cuda.ExternalStream(int(call("cuGreenCtxStreamCreate", context, _NON_BLOCKING, 0)))


def grids(graph):
    """How many blocks each kernel has, in a graph of kernels that was made with `keep_graph`."""
    count = call("cuGraphGetNodes", graph.raw_cuda_graph())[1]
    nodes = call("cuGraphGetNodes", graph.raw_cuda_graph(), count)[0]
    return [call("cuGraphKernelNodeGetParams", node).gridDimX for node in nodes]


def clone(graph):
    """Return a function that replays a clone of a graph that was made with `keep_graph`."""
    executable = call("cuGraphInstantiate", call("cuGraphClone", graph.raw_cuda_graph()), 0)
    return lambda: call("cuGraphLaunch", executable, torch.cuda.current_stream().cuda_stream)
