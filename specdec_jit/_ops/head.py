"""An LM head for drafting, which reads an eighth of the real one's bytes."""

from typing import Any

import torch

from .._launch import abi
from .._launch.checks import MAX_VOCABULARY, expect_int, expect_rows, scalar
from .._launch.export import Export, Fields
from .._launch.gate import expect_logits, expect_main
from .._types.logits import SparseLogits
from .._types.probs import LONGEST_LIST, USUAL_KEEP
from .head_columns import statistics_of

_PACK, _APPLY = Export("head", "pack_head"), Export("head", "apply_head")

MAX_HIDDEN_SIZE: int = abi.constant("kMaxHiddenSize")
_LARGEST_SLAB = abi.constant("kLargestSlab")
_TILE, _STEP = abi.constant("kTileTokens"), abi.constant("kStepColumns")
_SPAN_BYTES, _TERMS = abi.constant("kSpanBytes"), 2 + abi.constant("kDirections")


class DraftHead:
    """Finds the best tokens of an LM head for each hidden state, for `propose` to draft from.

    It scores the vocabulary with a copy of 2 bits a weight, and rescores the best rows with the
    head itself. So the logits that it lists are the head's own, but now and then it misses a token.
    That only costs a draft, as the verification keeps the text exact whatever was drafted. Never
    use it for the target's logits.

    Making one reads the weight a dozen times, and waits for the device.

    Args:
        weight: [V, K] in float32, float16 or bfloat16. It is kept by reference.
        bias: [V] in any of those dtypes, also kept by reference. -inf bans a token.
        scale, softcap: a logit is `z = scale * (weight @ state + bias)`, or with a soft cap
            `softcap * tanh(z / softcap)`. Both are positive.
    """

    def __init__(
        self,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        *,
        scale: float = 1.0,
        softcap: float | None = None,
    ) -> None:
        self._keep_weights("weight", weight, bias, scale, softcap)
        if not 1 <= len(self._weight) <= MAX_VOCABULARY:
            raise ValueError(
                f"weight must have from 1 to {MAX_VOCABULARY} rows, got {len(self._weight)}"
            )
        self._make_copy(len(self._weight), len(self._weight))

    def __call__(
        self,
        hidden_states: torch.Tensor,
        keep: int = USUAL_KEEP,
        *,
        enable_pdl: bool | None = False,
    ) -> SparseLogits:
        """List the best tokens of each row. The call never waits for the GPU, and can be captured.

        A row's list depends on that row alone. A token whose logit is -inf or NaN is not listed.

        Args:
            hidden_states: [..., K] in float32, float16 or bfloat16.
            keep: the length of each list, from 1 to 256. At least 64 tokens are rescored.
            enable_pdl: as in `verify_chain`.
        """
        states, fields = self._rows_of(hidden_states, keep)
        self._apply(states, fields, enable_pdl)
        return SparseLogits(fields["out_ids"], fields["out_logits"])

    def refresh(self) -> None:
        """Make the copy again, after the weight or the bias has changed in place.

        The copy keeps its memory, so captured graphs stay valid. Until this is called, the listed
        logits are already those of the new weight, but the tokens are chosen by the old one.
        """
        weight, stored = expect_logits("weight", self._weight), self._copy["statistics"]
        if weight.shape[1:] != (self._width,) or weight.device != stored.device:
            raise ValueError("weight has changed its shape or its device, so make a new DraftHead")
        with torch.inference_mode():
            found = statistics_of(weight[: self._size], self._whole_size, self._total)
            stored[:, : self._width] = found
        if self._size:
            _PACK.launch(self._copy | {"weight": weight, "bias": self._bias}, may_record=False)

    @property
    def nbytes(self) -> int:
        """The memory that the copy takes."""
        return sum(value.nbytes for value in self._copy.values() if torch.is_tensor(value))

    def _keep_weights(self, name: str, weight: Any, bias: Any, scale: Any, softcap: Any) -> None:
        self._weight, self._bias = weight, bias
        shape = expect_logits(name, expect_main(name, weight)).shape
        if len(shape) != 2 or not 1 <= shape[1] <= MAX_HIDDEN_SIZE:
            raise ValueError(
                f"{name} must have shape [V, K] with a hidden size K from 1 to {MAX_HIDDEN_SIZE},"
                f" got {list(shape)}"
            )
        if bias is not None:
            bias = expect_logits("bias", bias)
            if bias.shape != shape[:1] or bias.device != weight.device:
                raise ValueError(
                    f"bias must have shape [{shape[0]}] on {weight.device}, got"
                    f" {list(bias.shape)} on {bias.device}"
                )
        self._copy: Fields = {
            "scale": _positive("scale", scale),
            "softcap": 0.0 if softcap is None else _positive("softcap", softcap),
        }

    def _make_copy(self, size: int, whole_size: int) -> None:
        """It covers the first `size` rows, of the `whole_size` that all ranks have together."""
        self._size, self._whole_size, self._width = size, whole_size, self._weight.shape[1]
        tiles, columns = -(-size // _TILE), -(-self._width // _STEP) * _STEP
        device, spans = self._weight.device, columns // (4 * _SPAN_BYTES)
        statistics = torch.zeros(_TERMS, columns, dtype=torch.float32, device=device)
        statistics[1] = 1  # The padding has a scale too.
        self._copy |= {
            "size": size,
            "width": self._width,
            "statistics": statistics,
            "fields": statistics.new_empty(tiles, spans, _TILE, _SPAN_BYTES, dtype=torch.uint8),
            "terms": statistics.new_empty(tiles * _TILE, _TERMS),
        }
        # These are the sizes of the scratch memory in `HeadArgs`.
        self._slab_bytes = columns + 4 * _TERMS
        self._row_bytes = self._slab_bytes + 4 * columns + 2 * tiles * (_TILE + 1)
        self.refresh()

    def _total(self, own: torch.Tensor) -> torch.Tensor:
        return own

    def _rows_of(self, hidden_states: torch.Tensor, keep: int) -> tuple[torch.Tensor, Fields]:
        """Return the states as [rows, K], and the fields of their lists."""
        states = expect_main("hidden_states", hidden_states)
        *leading, width = states.shape or (None,)
        if width != self._width:
            raise ValueError(
                f"hidden_states must have shape [..., {self._width}], got {list(states.shape)}"
            )
        if not 1 <= (keep := expect_int("keep", keep)) <= LONGEST_LIST:
            raise ValueError(f"keep must be from 1 to {LONGEST_LIST}, got {keep}")
        if len(leading) != 1:
            states = states.reshape(-1, self._width)
        expect_rows("hidden_states", states.shape[0])
        ids = states.new_empty(*leading, keep, dtype=torch.int32)
        logits = torch.empty_like(ids, dtype=torch.float32)
        return states, {"keep": keep, "out_ids": ids, "out_logits": logits}

    def _apply(self, states: torch.Tensor, outputs: Fields, pdl: Any) -> None:
        size = states.shape[0] * self._row_bytes + _LARGEST_SLAB * self._slab_bytes
        fields = self._copy | outputs | {"hidden_states": states}
        fields["weight"], fields["bias"] = self._weight, self._bias
        fields["scratch"] = states.new_empty(size, dtype=torch.uint8)
        _APPLY.launch(fields, pdl, writes_ours=True)


def _positive(argument: str, value: Any) -> float:
    value = scalar(argument, value)
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{argument} must be a number, got {type(value).__name__}")
    if not 1e-30 < value < 1e30:
        raise ValueError(f"{argument} must be positive and finite in float32, got {value}")
    return float(value)
