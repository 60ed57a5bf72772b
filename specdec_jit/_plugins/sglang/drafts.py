"""Draws SGLang's drafts with `propose`, and keeps their lists by request slot."""

import numpy as np
import torch
from torch import Tensor

from ..._launch.export import VETTED, Export, Fields, Pdl
from ..._launch.supplier import warm_up
from ..._ops.propose import PROPOSE
from ..._types.probs import SparseProbs
from ..._types.tuner import tuner_fields
from ..._types.vocabulary import DraftVocabulary, vocabulary_fields
from ..core.drafts import CHAIN, Teacher, row_fields
from ..core.records import table_of
from ..core.settings import keep_setting
from .port import Admitted, Call, DraftRequest, Pool
from .step import SGLANGS

_PENALISE = Export("sglang", "sglang_draft_rows")

# The fields of `Admitted`. SGLang's own table may change under a step that is still running, which
# the ranks would see at different times.
_RECORD = np.dtype(
    [
        ("slot", np.int32),
        ("temperature", np.float32),
        ("top_k", np.int32),
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("penalty_index", np.int32),
        ("seed", np.int64),
    ]
)


class Drafter:
    """A draft that it has not drawn, as one from a prefill server, is verified as a fixed one."""

    def __init__(
        self, pool: Pool, nodes: int, target_ids: Tensor | None, is_seeded: bool, is_trusted: bool
    ) -> None:
        """`is_seeded` says that the requests' seeds reach the verification, and `is_trusted` that
        this release is known to leave our drafts as they are."""
        self._pool, self._is_seeded, device = pool, is_seeded, pool.device
        self._is_invariant = is_seeded or not is_trusted
        self.teacher = Teacher(nodes, pool.slots, device)
        self.random = np.random.default_rng(pool.entropy)  # The ranks' drafts have to agree.
        self._records = np.full(pool.slots, np.array((0, 1, 1, 1, 0, -1, 0), _RECORD))
        self._table, column = table_of(self._records, device)
        self._is_table_old = True
        # The ids and the bits of the probabilities lie side by side, for one launch to gather both.
        self._store = torch.zeros(
            pool.slots, 2, nodes, keep_setting(), dtype=torch.int32, device=device
        )
        self._drawn: set[int] = set()  # the slots whose next step has our first draft
        self._step: tuple[Tensor, Tensor, list[bool] | None] | None = None
        self._penalty_tables: tuple[Tensor, Tensor] | None = None
        self._penalties: Fields = {
            "penalty_indices": column.pop("penalty_index"),
            "tables": torch.zeros(4, dtype=torch.int64, device=device),
        }

        self._q = q = _lists_in(self._store)
        del column["slot"]
        self._fields: Fields = column | SGLANGS | CHAIN | tuner_fields(self.teacher.tuner) | VETTED
        self._fields |= {"out_ids": q.ids, "out_probs": q.probs, "keep": keep_setting()}
        self._fields["draft_invariant"] = int(self._is_invariant)
        self._columns = None
        if target_ids is not None:
            self._fields |= vocabulary_fields(DraftVocabulary(target_ids))
            self._penalties["target_ids"] = self._fields["target_ids"]
            self._columns = self._fields["draft_columns"].long().clamp(min=0)
        self.prepare()

    def warm_up(self, size: int) -> None:
        """Draw from a row for a target of that many tokens, and for a slot that does not exist."""
        size = size if self._columns is None else len(self._fields["target_ids"])
        slots = self._store.new_full((1,), -1)
        with warm_up():
            self.draw(DraftRequest(torch.zeros(1, size, device=slots.device), 0, slots, slots))

    def admit(self, requests: list[Admitted]) -> None:
        with np.errstate(over="ignore"):
            records = np.array([tuple(own) for own in requests], _RECORD)
        if not self._is_seeded:
            records["seed"] = self.random.integers(2**63, size=len(records))
        self._records[records["slot"]] = records
        self._drawn.difference_update(own.slot for own in requests)
        self._is_table_old = True

    def prepare(self) -> None:
        if self._is_table_old:
            self._upload(self._records.view(np.uint8).reshape(self._table.shape), self._table)
        self._is_table_old = False
        # They are kept alive for as long as a graph could look them up.
        tables = self._pool.penalty_tables()
        if _place_of(tables) != _place_of(self._penalty_tables):
            self._penalty_tables = tables
            self._upload(np.array(_place_of(tables)), self._penalties["tables"])

    def draw(self, request: DraftRequest) -> Tensor:
        """This may be captured, so it serves requests of all kinds. It edits the rows."""
        fields = row_fields(request.rows) | {"slots": request.slots}
        logits = fields["draft_logits"]
        if self._penalty_tables or request.positions is not None or is_captured(logits):
            more = {"draft_tokens": request.earlier_drafts, "positions": request.positions}
            _PENALISE.launch(self._penalties | fields | more, Pdl.START_EARLY, writes_ours=True)
        tokens = logits.new_empty(logits.shape[:-1], dtype=torch.int64)
        fields |= {"node": request.node, "offset": request.lengths, "out_drafts": tokens}
        PROPOSE.launch(self._fields | fields, Pdl.START_EARLY, writes_ours=True)
        return tokens if self._columns is None else self._columns[tokens]

    def begin_step(self, slots: list[int]) -> None:
        self._drawn.update(slots)

    def end_step(self, slots: list[int], on_device: Tensor, lengths: Tensor) -> None:
        drawn = self._drawn
        are_fixed = None if drawn.issuperset(slots) else [slot not in drawn for slot in slots]
        self._step = on_device, lengths, are_fixed
        drawn.difference_update(slots)

    def forget_step(self) -> None:
        self._step = None

    def with_q(self, call: Call, has_edits: bool) -> Call:
        """Make the call verify the step's drafts as the sampled ones that they are."""
        if self._step is None or call.drafting or not torch.is_tensor(call.settings["temperature"]):
            return call
        slots, lengths, are_fixed = self._step
        settings = call.settings | self.teacher.lesson(len(call.logits)) | {"tuner_slots": slots}
        if self._is_invariant:
            if not self._is_seeded:
                settings |= {"seed": self._fields["seed"][slots], "offset": lengths}
            return call._replace(settings=settings)
        # A lesson depends on how many drafts have stood, so the ranks need the same seed.
        settings |= {"seed": int(self.random.integers(2**63)), "offset": 0}
        if are_fixed is not None:
            on_device = slots.new_empty(len(slots), dtype=torch.int32)
            settings["draft_invariant"] = self._upload(np.array(are_fixed), on_device)
        drafting: Fields = {"draft_probs": self._q, "rule": "block"}
        if has_edits:  # Slots would also index their tables, which go by request.
            drafting["draft_probs"] = _lists_in(self._store.index_select(0, slots))
        else:
            drafting["slots"], settings["slots_index_only_q"] = slots, True
        return call._replace(settings=settings, drafting=drafting)

    @staticmethod
    def _upload(values: np.ndarray, out: Tensor) -> Tensor:
        """Without waiting, and from a copy, as the values may change before the GPU reads them."""
        staged = torch.empty_like(out, device="cpu", pin_memory=out.is_cuda)
        return out.copy_(staged.copy_(torch.from_numpy(values)), non_blocking=True)


def _lists_in(store: Tensor) -> SparseProbs:
    ids, probs = store.unbind(1)
    return SparseProbs(ids, probs.view(torch.float32))


def _place_of(tables: tuple[Tensor, Tensor] | None) -> tuple[int, ...]:
    """As `SglangDraftRows::Tables` in kernels_src/engines/sglang."""
    return (*map(Tensor.data_ptr, tables), *tables[0].shape) if tables else (0, 0, 0, 0)


def is_captured(beside: Tensor) -> bool:
    return beside.is_cuda and torch.cuda.is_current_stream_capturing()
