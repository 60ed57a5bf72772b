"""Makes the drafter that a call asks for."""

from .architecture import Architecture, check_tokenizers
from .call import LOG, Call
from .chain import DraftChain
from .drafters import Drafter, Drawing, ModelDrafter
from .grammar import Grammar
from .head import with_draft_head
from .lengths import Costs, Length
from .lookup import Lookup
from .model import Model
from .text import Text


class NoDrafts(Exception):
    """Says why a call has to go without drafts."""


def drafter_for(
    call: Call,
    target: Architecture,
    text: Text,
    drawing: Drawing,
    grammars: tuple[Grammar, ...] = (),
) -> Drafter:
    options, device = call.options, text.ids.device
    lookup = options.lookup(call.config)
    if lookup or options.draft_model is None:
        return Lookup(text, *lookup or (0,))
    draft = Architecture("draft_model", options.draft_model)
    check_tokenizers(target, draft)
    costs = Costs.on(device, draft.cost() / target.cost())
    adapts, most = options.drafts is None, len(drawing.widths)
    # A text starts out hopeful, so if it wants no draft now, it never will. Under an exact rule,
    # fixed drafts never change the text.
    if adapts and not Length(costs).wants(most) and options.rule != "typical":
        LOG.info("specdec_jit drafts by prompt lookup, as the draft model is too slow to pay")
        return Lookup(text, most)
    # A grammar may allow none of a head's best tokens.
    model = options.draft_model
    if model is draft.model and not drawing.samples() and not grammars:
        model = with_draft_head(model)
    chunk = call.config.prefill_chunk_size
    return ModelDrafter(
        _chain_of(draft, text, chunk)
        if draft.tree_problem
        else Model(model, draft, text, draft.positions, chunk=chunk),
        text,
        min(target.config.vocab_size, draft.config.vocab_size),
        drawing,
        [Length(costs) for _ in text.ids] if adapts else None,
        grammars,
        drawing.tuner(len(text.ids), device) if options.seed is None else None,
    )


def _chain_of(draft: Architecture, text: Text, chunk: int | None) -> DraftChain:
    if problem := draft.chain_problem:
        raise NoDrafts(f"the draft model {problem}")
    if not text.ends.any():
        raise NoDrafts("the draft model needs input_ids")
    if draft.positions and text.ids.shape[1] > draft.positions:
        raise NoDrafts(f"the text may outgrow the draft model's {draft.positions} positions")
    made = DraftChain(draft, text, chunk)
    if problem := made.chain.problem():
        raise NoDrafts(f"the draft model {problem}")
    return made
