"""The per-request settings, as one object and as the keywords that abbreviate it."""

from collections import namedtuple
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any, cast

import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from ._checks import choice
from ._gate import are_plain
from ._jit.ffi import tvm_ffi
from ._ops.history import TokenHistory, table_of
from ._seeds import Floats, Ints, as_int64

# In the order of `Convention` in rules/settings.h.
CONVENTIONS = ("transformers", "vllm", "sglang")
PENALTIES = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}  # off


@dataclass(frozen=True, eq=False)
class Sampling:
    """How each request is sampled. Pass it as `sampling=` to `sample` or to a verification.

    Each number is a scalar for all requests, or a tensor with an entry per request, or per slot if
    the call has `slots`. An engine makes one `Sampling` and updates its tensors in place. A call
    raises an error for a bad scalar, dtype or shape, and flags a bad entry in `status`.

    Attributes:
        temperature: divides the logits. 0 is greedy, with the lowest id on ties.
        top_k: keep the k likeliest tokens. 0 or less keeps all.
        top_p: keep a token if the ones likelier than it make up less than this share.
        min_p: keep a token if it is at least this many times as likely as the likeliest.
        seed: as a tensor, makes each request's result depend on its own inputs alone. An int is
            mixed with the row number. None draws one from the call's `generator`.
        offset: the position of the first token to be emitted; by default 0. With a `seed`, it
            must grow from step to step, or the steps repeat each other's random numbers.
        stop_tokens: [S] or [B, S], padded with -1. Nothing is emitted after one of these.
        max_tokens: how many tokens the request may still emit. `sample` always draws one token,
            and ignores this. It uses `stop_tokens` only for `min_tokens`.
        convention: whose sampler to reproduce. Under "transformers", top-p is a share of what
            top-k leaves, and tokens tied at a cut all stay. Under "sglang" it is a share of the
            whole row. Under "vllm" it is a share of what min-p and top-k leave, and top-k and
            top-p cut between tied tokens, keeping the lowest ids. SGLang also applies the next
            settings in another order, and its repetition penalty leaves out the prompt.
        min_tokens: how many tokens must still be emitted before one of `stop_tokens` may be.
            0 or less is off.
        repetition_penalty: divides the positive logits of the tokens in the prompt and the output,
            and multiplies the negative ones.
        presence_penalty: is subtracted from the logit of each token in the output.
        frequency_penalty: is subtracted once for each time that the token is in the output.
        history: the prompts and outputs, which the penalties need. At each row, the drafts on the
            path to that row count as output too.
        bias_ids: [M] or [B, M], padded with -1. M is at most 4096.
        bias_values: like `bias_ids`: what is added to each of those logits. -inf bans the token.
    """

    # These mirror the table in rules/settings.h, which parses and checks them.
    temperature: Floats = 1.0
    top_k: Ints = 0
    top_p: Floats = 1.0
    min_p: Floats = 0.0
    seed: Ints | None = None
    offset: Ints | None = None
    stop_tokens: torch.Tensor | None = None
    max_tokens: Ints | None = None
    convention: str = "transformers"
    min_tokens: Ints = 0
    repetition_penalty: Floats = 1.0
    presence_penalty: Floats = 0.0
    frequency_penalty: Floats = 0.0
    history: TokenHistory | None = None
    bias_ids: torch.Tensor | None = None
    bias_values: torch.Tensor | None = None

    def __post_init__(self) -> None:
        values: dict[str, Any] = {name: as_int64(name, getattr(self, name)) for name in _NAMES}
        values["convention"] = choice("convention", self.convention, CONVENTIONS)
        values["history"] = table_of(self.history)
        # Under torch.compile a float may travel as a tensor, which would count as a penalty in use.
        for name, off in PENALTIES.items() if self.history is None else ():
            if isinstance(values[name], float) and values[name] == off:
                values[name] = None
        object.__setattr__(self, "_binding", _Binding(Settings(**values)))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, name) for name in _NAMES)


_NAMES = [field.name for field in fields(Sampling)]

# The fields of a `Sampling` as the kernels take them. None leaves a setting off.
Settings = cast(Any, namedtuple)("Settings", _NAMES, defaults=[None] * len(_NAMES))

# The settings of a call, and the values that pass them to an export: either one array that holds
# them all, or True followed by each of them, or None followed by those up to `convention`.
Bound = tuple[Any, tuple[Any, ...]]


def unbound(settings: Any) -> Bound:
    return settings, (True, *settings)


class _Binding:
    """Converts a `Sampling` for tvm-ffi once, which would cost each call more than all its checks.

    The array holds the tensors' addresses. So it is made again if one of them has moved, as after
    `resize_`.
    """

    def __init__(self, settings: Any) -> None:
        self.settings = settings
        self.tensors = [value for value in settings if isinstance(value, torch.Tensor)]
        self.latest: tuple[list[int] | None, Bound] = None, (None, ())

    def renew(self, addresses: list[int]) -> Bound:
        bound = unbound(self.settings)  # whatever is odd goes through the gate at each call
        with suppress(RuntimeError, BufferError):
            if are_plain(self.settings):
                values = [v.detach() if isinstance(v, torch.Tensor) else v for v in self.settings]
                bound = self.settings, (tvm_ffi.Array(values),)
        self.latest = addresses, bound
        return bound


_address_of = torch.Tensor.data_ptr


class _UnsetFloat(float):
    """A keyword's default, which can be told from the same number given by the caller."""


class _UnsetInt(int):
    """The same for an int."""


UNSET_ONE, UNSET_ZERO, UNSET_INT = _UnsetFloat(1), _UnsetFloat(0), _UnsetInt(0)


def settings_of(
    sampling: Sampling | None,
    temperature: Floats = UNSET_ONE,
    top_k: Ints = UNSET_INT,
    top_p: Floats = UNSET_ONE,
    min_p: Floats = UNSET_ZERO,
    seed: Ints | None = None,
    offset: Ints | None = None,
    stop_tokens: torch.Tensor | None = None,
    max_tokens: Ints | None = None,
) -> Bound:
    """Return the settings of a call, which has either a `Sampling` or keywords."""
    if sampling is None:
        # In torch 2.11, torch.compile cannot ask whether a number that varies is a given object.
        passed = (
            None,
            None if type(temperature) is _UnsetFloat else temperature,
            None if type(top_k) is _UnsetInt else as_int64("top_k", top_k),
            None if type(top_p) is _UnsetFloat else top_p,
            None if type(min_p) is _UnsetFloat else min_p,
            None if seed is None else as_int64("seed", seed),
            None if offset is None else as_int64("offset", offset),
            stop_tokens,
            None if max_tokens is None else as_int64("max_tokens", max_tokens),
            None,
        )
        # This has half the fields, and takes half the time of `unbound`.
        return tuple.__new__(Settings, passed[1:]), passed
    if not isinstance(sampling, Sampling):
        raise TypeError(f"sampling must be a specdec_jit.Sampling, got {type(sampling).__name__}")
    if (
        temperature is top_p is UNSET_ONE
        and top_k is UNSET_INT
        and min_p is UNSET_ZERO
        and seed is offset is stop_tokens is max_tokens is None
    ):
        binding = sampling._binding  # type: ignore[attr-defined]
        if torch.compiler.is_compiling() or is_in_torch_dispatch_mode():
            return unbound(binding.settings)
        try:
            addresses, (known, bound) = list(map(_address_of, binding.tensors)), binding.latest
        except RuntimeError:  # a tensor has no address, and the gate will say which
            return unbound(binding.settings)
        return bound if addresses == known else binding.renew(addresses)
    keywords = temperature, top_k, top_p, min_p, seed, offset, stop_tokens, max_tokens
    settings, _ = settings_of(None, *keywords)
    given = [name for name, value in settings._asdict().items() if value is not None]
    raise ValueError(f"sampling excludes the keywords for its fields, got {', '.join(given)}")
