"""The per-request settings, as one object and as the keywords that abbreviate it."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from .._launch import abi
from .._launch.checks import choice
from .._launch.export import VETTED, Fields
from .._launch.gate import are_plain, number
from .._launch.tracing import is_traced
from .history import HistoryTable, history_fields

if TYPE_CHECKING:
    from .._ops.history import TokenHistory

Ints = int | torch.Tensor
Floats = float | torch.Tensor

CONVENTIONS = abi.members("Convention")
PENALTIES = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}  # off

_NO_ARRAYS = int, float, str, torch.Tensor, type(None), HistoryTable
_address_of = torch.Tensor.data_ptr


class UnsetFloat(float):
    """A default, which can be told from the same number given by the caller."""


class UnsetInt(int):
    """The same for an int."""


UNSET_ONE, UNSET_ZERO, UNSET_INT = UnsetFloat(1), UnsetFloat(0), UnsetInt(0)


@dataclass(eq=False)
class Sampling:
    """How each request is sampled. Pass it as `sampling=` to `sample` or to a verification.

    Each number is a scalar for all requests, or a tensor with an entry per request, or per slot if
    the call has `slots`. An engine makes one `Sampling` and updates its tensors in place. A field
    may also be assigned, which a captured CUDA graph does not see. A call raises an error for a bad
    scalar, dtype or shape, and flags a bad entry in `status`.

    Attributes:
        temperature: divides the logits. 0 is greedy, with the lowest id on ties.
        top_k: keep the k likeliest tokens. 0 or less keeps all.
        top_p: keep a token if the ones likelier than it make up less than this share.
        min_p: keep a token if it is at least this many times as likely as the likeliest.
        seed: as a tensor, makes each request's result depend on its own inputs alone. An int is
            mixed with the row number. None draws one from the call's `generator`.
        offset: the position of the first token to be emitted, which a `seed` needs. Advance it
            at each step, so that the step gets new random numbers.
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
        draft_invariant: makes a seeded text the same whatever drafts it gets, and the same as with
            none. The drafts are verified as fixed ones, and `propose` draws them with the target's
            own random numbers. They then stand more often than the argmax, but less than otherwise.
    """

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
    history: "TokenHistory | None" = None
    bias_ids: torch.Tensor | None = None
    bias_values: torch.Tensor | None = None
    draft_invariant: bool | torch.Tensor = False

    _prepared = None  # until all the attributes are set

    def __post_init__(self) -> None:
        object.__setattr__(self, "_prepared", _Prepared(self))

    def __setattr__(self, name: str, value: Any) -> None:
        if self._prepared is None:
            object.__setattr__(self, name, value)
        elif value is not getattr(self, name):
            vars(self).update(vars(replace(self, **{name: value})))


_DEFAULTS = {name: getattr(Sampling, name) for name in abi.SETTINGS}


class _Prepared:
    """A `Sampling` as the fields of an export. They pass the gate again only if a tensor moves."""

    def __init__(self, sampling: Sampling) -> None:
        self.fields = _fields_of(sampling)
        self.tensors = [value for value in self.fields.values() if isinstance(value, torch.Tensor)]
        self.vetted: tuple[list[int] | None, Fields] = None, {}  # for tensors at these addresses
        values = [getattr(sampling, name) for name in abi.SETTINGS]
        # A numpy array with no dimensions has become a number, but may still change in place.
        self.is_converted = any([not isinstance(v, _NO_ARRAYS) for v in values])
        self.is_converted |= getattr(sampling.draft_invariant, "dtype", None) is torch.bool

    def current(self, sampling: Sampling) -> Fields:
        if self.is_converted:
            return _fields_of(sampling)
        if torch.compiler.is_compiling() or is_in_torch_dispatch_mode():
            return self.fields.copy()
        try:
            addresses = list(map(_address_of, self.tensors))
        except RuntimeError:  # a tensor has no address, and the gate will say which
            return self.fields.copy()
        if addresses != self.vetted[0]:
            if not are_plain(self.fields.values()):
                return self.fields.copy()
            self.vetted = addresses, self.fields | VETTED
        return self.vetted[1].copy()


def _fields_of(sampling: Sampling) -> Fields:
    """Only the settings that are in use, since each one costs a call time."""
    fields: Fields = {"convention": choice("convention", sampling.convention, CONVENTIONS)}
    if sampling.history is not None:
        fields |= history_fields(sampling.history)
    for name in abi.SETTINGS:
        value = getattr(sampling, name)
        if value is None or name in fields:
            continue
        # torch.compile would specialise on a number that is compared. But there a float may travel
        # as a tensor, which would count as a penalty in use, and ask for a history.
        lacks_history = name in PENALTIES and sampling.history is None
        if lacks_history or not torch.compiler.is_compiling():
            default = _DEFAULTS[name]
            if type(value) is type(default) and value == default:
                continue
        fields[name] = as_int64(name, value)
    invariant = fields.pop("draft_invariant", False)
    if isinstance(invariant, torch.Tensor) and invariant.dtype is torch.bool:
        invariant = invariant.int()
    if invariant is not False:
        fields["draft_invariant"] = 1 if invariant is True else invariant
    return fields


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
) -> Fields:
    """Return a new dict of the settings of a call, which has either a `Sampling` or keywords."""
    given: Fields = {}
    # In torch 2.11, torch.compile cannot ask whether a number that varies is a given object.
    if type(temperature) is not UnsetFloat:
        given["temperature"] = temperature
    if type(top_k) is not UnsetInt:
        given["top_k"] = as_int64("top_k", top_k)
    if type(top_p) is not UnsetFloat:
        given["top_p"] = top_p
    if type(min_p) is not UnsetFloat:
        given["min_p"] = min_p
    if seed is not None:
        given["seed"] = as_int64("seed", seed)
    if offset is not None:
        given["offset"] = as_int64("offset", offset)
    if stop_tokens is not None:
        given["stop_tokens"] = stop_tokens
    if max_tokens is not None:
        given["max_tokens"] = as_int64("max_tokens", max_tokens)
    if sampling is None:
        return given
    if not isinstance(sampling, Sampling):
        raise TypeError(f"sampling must be a specdec_jit.Sampling, got {type(sampling).__name__}")
    if given:
        raise ValueError(f"sampling excludes the keywords for its fields, got {', '.join(given)}")
    return sampling._prepared.current(sampling)  # type: ignore[attr-defined]


def as_int64(argument: str, value: Any) -> Any:
    """Wrap an unsigned 64-bit int. The kernels' own checks judge anything that is no int."""
    if type(value) is torch.Tensor:
        return value
    if type(value) is not int:
        value = known(value)
    if not isinstance(value, int) or -(2**63) <= value < 2**63:
        return value
    if not 0 <= value < 2**64:
        raise ValueError(f"{argument} must fit in 64 bits, got {value}")
    return value - 2**64


def known(value: Any) -> Any:
    """A numpy scalar becomes a Python number, except in a graph, which may not know its value."""
    if value is None or isinstance(value, (float, torch.Tensor)) or is_traced():
        return value
    return number(value)
