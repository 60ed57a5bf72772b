"""Tensors and numbers in the forms that callers really hold, and some that they should not."""

import contextlib

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore

ALL_DTYPES = sorted({v for v in vars(torch).values() if isinstance(v, torch.dtype)}, key=str)


class Tagged(torch.Tensor):
    """An ordinary subclass, whose memory holds its values."""


class Doubled(torch.Tensor):
    """Has memory, but its values are twice what is stored there."""

    @staticmethod
    def __new__(cls, tensor):
        return torch.Tensor._make_subclass(cls, tensor // 2)

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise NotImplementedError


@contextlib.contextmanager
def one_rank():
    """A process group for `distributed`, which opens no socket."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def distributed(tensor):
    return DTensor.from_local(tensor, DeviceMesh(tensor.device.type, [0]))


def shifted(tensor):
    """The same values at an offset, so that the address is not null once the memory is missing."""
    return torch.stack([tensor, tensor])[1]


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


# Every function takes these as it takes the tensor that they are made from.
EQUAL = {
    "a subclass": lambda t: t.clone().as_subclass(Tagged),
    "a parameter": lambda t: torch.nn.Parameter(t.clone(), t.is_floating_point()),
    "a collective's result": lambda t: AsyncCollectiveTensor(t.clone()),
    "a negated view": lambda t: torch._neg_view(-t),
}
UNUSABLE = {
    "a DTensor": distributed,
    "a DTensor at an offset": lambda t: distributed(torch.stack([t, t]))[1],
    "a subclass with values of its own": Doubled,
    "fake": lambda t: FakeTensorMode().from_tensor(t),
    "fake at an offset": lambda t: FakeTensorMode().from_tensor(shifted(t)),
    "meta": lambda t: t.to("meta"),
    "sparse": lambda t: t.to_sparse(),
    "compressed": lambda t: t.reshape(1, -1).to_sparse_csr(),
    "nested": lambda t: torch.nested.nested_tensor([t.flatten(), t.flatten()[1:]]),
    "freed": lambda t: freed(t.clone()),
    "freed at an offset": lambda t: freed(shifted(t)),
    "functional": lambda t: torch._to_functional_tensor(shifted(t)),
    "a list": lambda t: t.tolist() if t.dim() else [t.item()],
}


def in_dtype(tensor, dtype):
    """Return the tensor in that dtype, and its values there in its own dtype if it has any."""
    if "float4" not in str(dtype) and (dtype.is_floating_point or dtype in _WHOLE):
        converted = tensor.to(dtype, copy=True)
        return converted, converted.to(tensor.dtype, copy=True)
    return torch.empty(tensor.shape, dtype=dtype), tensor


_WHOLE = {
    *(torch.bool, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64),
}


def numpy_scalars(number):
    """All that equal this Python number, and are of its kind."""
    kinds = {
        bool: [np.bool_],
        int: [np.int8, np.uint8, np.int32, np.int64, np.uint64],
        float: [np.float16, np.float32, np.float64, np.longdouble],
    }[type(number)]
    fitting = [k for k in kinds if type(number) is not int or number <= np.iinfo(k).max]
    scalars = [kind(number) for kind in fitting if kind(number).item() == number]
    return [*scalars, np.array(number)]
