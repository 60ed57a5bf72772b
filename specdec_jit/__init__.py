"""Exact, single-launch verification of speculative drafts.

The names below and those of `specdec_jit.distributed` and `specdec_jit.compat` are the whole public
API. Modules that start with an underscore are private.
"""

from . import distributed as distributed
from ._jit.errors import BuildError
from ._launch.supplier import warm_up
from ._ops.draft import draw_children
from ._ops.head import DraftHead
from ._ops.history import TokenHistory
from ._ops.propose import propose
from ._ops.sample import sample
from ._ops.softmax import softmax
from ._ops.tree_shapes import parents_from_choices, parents_from_links, parents_from_paths
from ._ops.tree_utils import Compaction, compaction, extract_draft_tokens, tree_mask, tree_positions
from ._ops.verify import verify_chain, verify_tree
from ._types.logits import SparseLogits
from ._types.logprobs import Logprobs
from ._types.probs import DenseProbs, SparseProbs
from ._types.result import Finish, Status, VerifyResult
from ._types.sampling import Sampling
from ._types.tuner import DraftTuner
from ._types.vocabulary import DraftVocabulary

__version__ = "0.2.0"
__all__ = [
    "BuildError",
    "Compaction",
    "DenseProbs",
    "DraftHead",
    "DraftTuner",
    "DraftVocabulary",
    "Finish",
    "Logprobs",
    "Sampling",
    "SparseLogits",
    "SparseProbs",
    "Status",
    "TokenHistory",
    "VerifyResult",
    "compaction",
    "draw_children",
    "extract_draft_tokens",
    "parents_from_choices",
    "parents_from_links",
    "parents_from_paths",
    "propose",
    "sample",
    "softmax",
    "tree_mask",
    "tree_positions",
    "verify_chain",
    "verify_tree",
    "warm_up",
]
