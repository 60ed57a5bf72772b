"""The environment variable that both plugins read."""

import os

from ..._types.probs import LONGEST_LIST, USUAL_KEEP

KEEP = "SPECDEC_JIT_DRAFT_KEEP"


def keep_setting() -> int:
    """How many tokens a draft is chosen from. 0 leaves all drafting to the engine."""
    text = os.environ.get(KEEP) or str(USUAL_KEEP)
    if not (text.isdecimal() and int(text) <= LONGEST_LIST):
        raise ValueError(f"{KEEP} must be a number from 0 to {LONGEST_LIST}, got {text!r}")
    return int(text)
