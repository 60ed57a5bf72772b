"""The kernels that an engine's plugin can call, which are all that its deployment prebuilds."""

from collections.abc import Iterable, Iterator

from .._jit.spec import Artifact, Target
from .modules import (
    DESCRIPTION,
    EDITED_CHAINS,
    EDITED_PROPOSAL,
    EXACT_CHAINS,
    FEATURES,
    MATCHED_TREES,
    MODULES,
    PROPOSAL,
    SERVING,
    VARIANTS,
)

# For each dtype, its packing for rows that are made of whole vectors, and for those that are not.
DTYPES = {
    "bfloat16": ("bfloat16", "ragged_bfloat16"),
    "float16": ("float16", "ragged_float16"),
    "float32": ("float32", "any_row"),
}

Calls = Iterator[tuple[str, int, str]]  # each one's module, features and packing


def _packing(dtype: str, size: int) -> str:
    """The one that the kernels choose for contiguous rows of this size."""
    return DTYPES[dtype][size % (4 if dtype == "float32" else 8) > 0]


def _calls_in_vllm(dtype: str, size: int) -> Calls:
    yield from (("vllm", features, _packing(dtype, size)) for features in SERVING)
    yield "propose", EDITED_PROPOSAL, _packing(dtype, size)
    # Some requests are verified on a float32 copy of their rows.
    for features in (own for own in EXACT_CHAINS if own & FEATURES["fixed_drafts"]):
        yield "vllm", features, _packing("float32", size)


def _calls_in_sglang(dtype: str, size: int) -> Calls:
    """Some steps get the target's logits in float32. A dense q may be in any form."""
    yield from (("propose", PROPOSAL, _packing(own, size)) for own in ("float32", dtype))
    edited = (own for own in EDITED_CHAINS if not own & FEATURES["sampled_drafts"])
    for features in (*EXACT_CHAINS, *edited, *MATCHED_TREES, DESCRIPTION):
        yield "verify", features, _packing("float32", size)
        has_dense_q = features & FEATURES["sampled_drafts"]
        yield "verify", features, "any_row" if has_dense_q else _packing(dtype, size)


# Each engine has a module of its own name and the draft head, beside those of its calls.
ENGINES = {"vllm": _calls_in_vllm, "sglang": _calls_in_sglang}


def artifacts_in(engine: str, target: Target, dtypes: Iterable[str], size: int) -> list[Artifact]:
    """For models of these dtypes, whose vocabulary has this size."""
    calls = [call for dtype in dtypes for call in ENGINES[engine](dtype, size)]
    modules = dict.fromkeys([engine, "head", *(module for module, _, _ in calls)])
    generals = (c for module in modules if module in VARIANTS for c in VARIANTS[module].generals())
    tuned = (VARIANTS[module].variant(features, packing) for module, features, packing in calls)
    cubins = () if target.arch is None else dict.fromkeys((*generals, *tuned))
    return [*map(MODULES.__getitem__, modules), *cubins]
