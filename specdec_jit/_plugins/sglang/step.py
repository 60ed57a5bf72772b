"""One verification, from SGLang's logits and settings to the tensors that its workers expect."""

from typing import Any

import torch

from ..._launch.export import Export, Fields
from ..._ops.verify import VERIFY, run_verification, tree_fields
from ..._types.logprobs import Logprobs
from ..._types.result import VerifyResult
from ..._types.sampling import CONVENTIONS
from ..core.faults import FaultLog
from ..core.mirror import Mirror
from .port import SGLANG, Call

_PARENTS = Export("sglang", "sglang_parents")
_TREE_OUTPUTS = Export("sglang", "sglang_tree_outputs")
_BLOCK_OUTPUTS = Export("sglang", "sglang_block_outputs")
SGLANGS = {"convention": CONVENTIONS["sglang"], "settings_are_sglangs": True}


class Faults:
    """The kernels count on the device. The host reads a copy that it asked for a second ago."""

    def __init__(self, device: torch.device) -> None:
        self.tensor = torch.zeros(2, dtype=torch.int32, device=device)
        self._mirror = Mirror(lambda: self.tensor)
        self._log, self._reported = FaultLog(SGLANG.log), 0

    def count(self) -> int:
        return int(self._mirror.values[0])

    def report(self) -> None:
        if not self._log.takes_turn():
            return
        count, status = self._mirror.values.tolist()
        if count != self._reported:
            self._reported = count
            self._log.warn(count, status)
        self._mirror.refresh()


def verify(call: Call, logprobs: bool | Logprobs = False) -> VerifyResult:
    candidates, fields = call.candidates, call.settings | SGLANGS
    if call.links is None:
        fields["draft_tokens"] = candidates[:, 1:]
    else:
        parents = candidates.new_empty(candidates.shape, dtype=torch.int32)
        links = {"retrieve_next_token": call.links[0], "retrieve_next_sibling": call.links[1]}
        _PARENTS.launch(links | {"parents": parents}, writes_ours=True)
        fields |= tree_fields(candidates, parents)
    logits = call.logits.view(*candidates.shape, -1)
    return run_verification(VERIFY, logits, fields, logprobs=logprobs, **call.drafting)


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
    fields = _fields_of(result, faults) | {"depths": depths, "nodes": result.nodes}
    fields |= {"predict": predict, "accept_index": rows, "accept_lens": lengths}
    _TREE_OUTPUTS.launch(fields, writes_ours=True)
    return buffer, (predict, lengths, rows)


def block_outputs(
    result: VerifyResult, most_tokens: torch.Tensor | None, faults: Faults
) -> tuple[Any, ...]:
    """Return the accepted drafts, the token after them, and the drafts that the cutoff trimmed."""
    kinds = {"accepted": torch.int32, "bonus": torch.int64, "trimmed": torch.int32}
    outputs = {name: torch.empty_like(result.status, dtype=kind) for name, kind in kinds.items()}
    fields = _fields_of(result, faults) | {"cutoff_verify_lens": most_tokens} | outputs
    _BLOCK_OUTPUTS.launch(fields, writes_ours=True)
    return tuple(outputs.values())


def _fields_of(result: VerifyResult, faults: Faults) -> Fields:
    """The launch also completes the result's lists of the likeliest tokens, in place."""
    return {
        "tokens": result.tokens,
        "num_accepted": result.num_accepted,
        "num_emitted": result.num_emitted,
        "status": result.status,
        "faults": faults.tensor,
        "top_ids": result.top_ids,
        "top_logprobs": result.top_logprobs,
    }
