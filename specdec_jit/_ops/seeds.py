"""Turns a caller's choice of randomness into the seed that the kernels take."""

import threading

import torch

from .._launch.export import Fields
from .._launch.tracing import is_traced
from .._types.sampling import Ints, known

# Far more than a torch op takes, so that another thread's share is never handed out again.
_RESERVED = 1 << 24
# 2**64 over the golden ratio keeps nearby seeds far apart. The kernels scramble the sum.
_SPREAD = 0x9E3779B97F4A7C15
_reserving = threading.Lock()


def complete_seed(
    settings: Fields, generator: torch.Generator | None, beside: torch.Tensor
) -> None:
    """Give these settings a fresh seed if they have none and need one."""
    if settings.get("seed") is None:
        if not is_greedy(settings):
            settings["seed"] = draw_seed(generator, beside)
    elif generator is not None:
        raise ValueError("seed and generator exclude each other")
    elif settings.get("offset") is None and not is_greedy(settings):
        raise ValueError(
            "offset is needed for seed. Pass the position of the first token to be emitted, and "
            "advance it at each step: steps with equal offsets repeat their random numbers, which "
            "biases the text. A single call may pass offset=0."
        )


def is_greedy(settings: Fields) -> bool:
    """Whether the host can see that every request is."""
    temperature = known(settings.get("temperature"))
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
