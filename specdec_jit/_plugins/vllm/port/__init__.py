"""All that the plugin knows of vLLM. No other module imports vLLM, or reads one of its objects.

The front end imports this too, so vLLM's worker code is imported only when a class here is made.
That also checks all that the class will use later, and raises if this vLLM lacks any of it.
"""

from .batch import Batch, DraftRows, Masks, Output, Rows, SamplerOutput, Scores, Stock
from .calls import Calls
from .heads import DraftProcessors
from .made_up import made_up_runner
from .names import VLLM
from .samplers import Samplers
from .speculator import DraftRequest, Speculator
from .state import Needs, State
from .worker import (
    Worker,
    after_each_worker_starts,
    check_names,
    copy_variables_to_ray_workers,
    is_allowed,
)

__all__ = [
    "VLLM", "Batch", "Calls", "DraftProcessors", "DraftRequest", "DraftRows", "Masks", "Needs",
    "Output", "Rows", "SamplerOutput", "Samplers", "Scores", "Speculator", "State", "Stock",
    "Worker", "after_each_worker_starts", "check_names", "copy_variables_to_ray_workers",
    "is_allowed", "made_up_runner",
]  # fmt: skip
