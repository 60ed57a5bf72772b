"""Turns a caller's choice of randomness into the seed that the kernels take."""

import threading
from typing import Any

import torch

from ._gate import number
from ._tracing import is_traced

Ints = int | torch.Tensor
Floats = float | torch.Tensor

# Far more than a torch op takes, so that another thread's share is never handed out again.
_RESERVED = 1 << 24
# 2**64 over the golden ratio keeps nearby seeds far apart. The kernels scramble the sum.
_SPREAD = 0x9E3779B97F4A7C15
_reserving = threading.Lock()


def seed_unless_given(
    settings: Any, generator: torch.Generator | None, beside: torch.Tensor
) -> Ints | None:
    """Return a fresh seed if these `Settings` have none and need one."""
    if settings.seed is None:
        return None if is_greedy(settings) else draw_seed(generator, beside)
    if generator is not None:
        raise ValueError("seed and generator exclude each other")
    return None


def is_greedy(settings: Any) -> bool:
    """Whether the host can see that every request is."""
    temperature = _known(settings.temperature)
    return isinstance(temperature, (int, float)) and temperature == 0


def draw_seed(generator: torch.Generator | None, beside: torch.Tensor) -> Ints:
    device = beside.device
    if generator is not None:
        if not isinstance(generator, torch.Generator):
            raise TypeError(f"generator must be a torch.Generator, got {type(generator).__name__}")
        if generator.device.type != device.type:
            raise ValueError(f"generator is on {generator.device}, but the logits are on {device}")
    # torch can tell whether a launch is being recorded only for the current device.
    if (
        beside.is_cuda
        and not is_traced()
        and (index := device.index) == torch.cuda.current_device()
        and not torch.cuda.is_current_stream_capturing()
    ):
        return _reserve_seed(generator or torch.cuda.default_generators[index])
    # On the device, torch keeps the draws fresh across replays of a graph.
    return torch.randint(2**63 - 1, (), dtype=torch.int64, device=device, generator=generator)


def _reserve_seed(generator: torch.Generator) -> int:
    """Make a seed of a CUDA generator's state and advance it, which needs no launch."""
    with _reserving:
        offset = generator.get_offset()
        generator.set_offset(offset + _RESERVED)
    return (generator.initial_seed() * _SPREAD + offset) % 2**64 - 2**63


def as_int64(argument: str, value: Ints) -> Ints:
    """Wrap an unsigned 64-bit int. The kernels' own checks judge anything that is no int."""
    if type(value) is torch.Tensor:
        return value
    if type(value) is not int:
        value = _known(value)
    if not isinstance(value, int) or -(2**63) <= value < 2**63:
        return value
    if not 0 <= value < 2**64:
        raise ValueError(f"{argument} must fit in 64 bits, got {value}")
    return value - 2**64


def _known(value: Any) -> Any:
    """A numpy scalar becomes a Python number, except in a graph, which may not know its value."""
    if value is None or isinstance(value, (float, torch.Tensor)) or is_traced():
        return value
    return number(value)
