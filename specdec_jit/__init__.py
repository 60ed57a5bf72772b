"""Exact, single-launch verification of speculative drafts.

The names below are the whole public API. Modules that start with an underscore are private.
"""

from ._jit.errors import BuildError
from ._result import Finish, Status, VerifyResult
from ._sample import sample
from ._softmax import softmax
from ._verify import verify_chain, verify_tree
from ._vocabulary import DraftVocabulary

__version__ = "0.1.0"
__all__ = [
    "BuildError",
    "DraftVocabulary",
    "Finish",
    "Status",
    "VerifyResult",
    "sample",
    "softmax",
    "verify_chain",
    "verify_tree",
]
