"""All that the plugin knows of SGLang. No other module imports SGLang, or reads one of its objects.

Making a `Release` checks all that the hooks will read later, and raises if SGLang lacks any of it.
"""

from .calls import Call, Committed, Release
from .drafting import Admitted, DraftRequest, Pool
from .heads import DraftProcessors
from .logits import StepLogits, TargetProcessors
from .made_up import MadeUp, made_up_scheduler
from .names import ACCEPTS, ADJUST, COMMIT, SGLANG, STAGES
from .scores import Scores, Scoring, Wanted
from .server import Server, around, before_and_after_start, is_allowed, share_with_other_ranks
from .stages import Biases, PenaltyTables, Stages

__all__ = [
    "ACCEPTS", "ADJUST", "COMMIT", "SGLANG", "STAGES", "Admitted", "Biases", "Call", "Committed",
    "DraftProcessors", "DraftRequest", "MadeUp", "PenaltyTables", "Pool", "Release", "Scores",
    "Scoring", "Server", "Stages", "StepLogits", "TargetProcessors", "Wanted", "around",
    "before_and_after_start", "is_allowed", "made_up_scheduler", "share_with_other_ranks",
]  # fmt: skip
