"""One verification, from SGLang's logits and settings to the tensors that its workers expect."""

from typing import Any

import torch

from ..._launch import launch
from ..._ops.verify import Tree, run_verification
from ..._result import VerifyResult
from ..._sampling import CONVENTIONS, Settings, unbound
from ..core.faults import FaultLog
from .port import SGLANG, Call

_CONVENTION = CONVENTIONS.index("sglang")


class Faults:
    """The kernels count on the device. The host reads a copy that it asked for a second ago."""

    def __init__(self, device: torch.device) -> None:
        self.tensor = torch.zeros(2, dtype=torch.int32, device=device)
        self._copy = torch.zeros_like(self.tensor, device="cpu", pin_memory=self.tensor.is_cuda)
        self._log, self._reported = FaultLog(SGLANG.log), 0

    def report(self) -> None:
        if not self._log.takes_turn():
            return
        count, status = self._copy.tolist()
        if count != self._reported:
            self._reported = count
            self._log.warn(count, status)
        self._copy.copy_(self.tensor, non_blocking=True)


def verify(call: Call) -> VerifyResult:
    candidates = call.candidates
    tree: Tree = ()
    if call.links is not None:
        parents = candidates.new_empty(candidates.shape, dtype=torch.int32)
        launch("sglang", "parents", call.links, (parents,), True)
        tree = parents, None, 0
    return run_verification(
        "verify_in_sglang",
        call.logits.view(*candidates.shape, -1),
        candidates if tree else candidates[:, 1:],
        unbound(Settings(**call.settings, convention=_CONVENTION)),
        tree,
        leading=(len(tree) > 0,),
        **call.drafting,
    )


def tree_outputs(
    result: VerifyResult, depths: int, faults: Faults
) -> tuple[torch.Tensor, tuple[Any, ...]]:
    """Return one buffer, and in it `predict`, `accept_lens` and `accept_index`."""
    batch, nodes = result.tokens.shape
    # Triton compiles a kernel again for each alignment of its arguments.
    lengths_at = -(-batch * nodes // 4) * 4
    rows_at = lengths_at + -(-batch // 4) * 4
    buffer = result.tokens.new_empty(rows_at + batch * depths)
    predict = buffer.as_strided((batch * nodes,), (1,))
    lengths = buffer.as_strided((batch,), (1,), lengths_at)
    rows = buffer.as_strided((batch, depths), (depths, 1), rows_at)
    inputs = *_fields_of(result, faults), depths, result.nodes
    launch("sglang", "tree_outputs", inputs, (predict, rows, lengths), True)
    return buffer, (predict, lengths, rows)


def block_outputs(
    result: VerifyResult, most_tokens: torch.Tensor | None, faults: Faults
) -> tuple[Any, ...]:
    """Return the accepted drafts, the token after them, and the drafts that the cutoff trimmed."""
    kinds = torch.int32, torch.int64, torch.int32
    outputs = tuple(torch.empty_like(result.status, dtype=kind) for kind in kinds)
    launch("sglang", "block_outputs", (*_fields_of(result, faults), most_tokens), outputs, True)
    return outputs


def _fields_of(result: VerifyResult, faults: Faults) -> tuple[Any, ...]:
    """In the order of `SglangResult` in engines/sglang/args.h."""
    return result.tokens, result.num_accepted, result.num_emitted, result.status, faults.tensor
