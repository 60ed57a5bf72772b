"""The kernels that an engine's plugin can call, which are all that its deployment prebuilds."""

from collections.abc import Iterable, Iterator

from ._jit.spec import Artifact, Target
from ._modules import (
    EDITED_CHAINS,
    EXACT_CHAINS,
    MATCHED_TREES,
    MODULES,
    PROPOSALS,
    SERVING,
    VARIANTS,
    Feature,
    Packing,
)

# For each dtype, how its rows are read if they are made of whole vectors, and if they are not.
DTYPES = {
    "bfloat16": (Packing.BFLOAT16, Packing.RAGGED_BFLOAT16),
    "float16": (Packing.FLOAT16, Packing.RAGGED_FLOAT16),
    "float32": (Packing.FLOAT32, Packing.ANY_ROW),
}

Calls = Iterator[tuple[str, Feature, Packing]]


def _packing(dtype: str, size: int) -> Packing:
    """This mirrors `packing_of` in cuda/tiles/packing.h."""
    return DTYPES[dtype][size % (4 if dtype == "float32" else 8) > 0]


def _calls_in_vllm(dtype: str, size: int) -> Calls:
    yield from (("vllm", features, _packing(dtype, size)) for features in SERVING)
    yield "propose", PROPOSALS[0], _packing(dtype, size)
    # Some requests are verified on a float32 copy of their rows.
    for features in (own for own in EXACT_CHAINS if Feature.FIXED_DRAFTS in own):
        yield "vllm", features, _packing("float32", size)


def _calls_in_sglang(_: str, size: int) -> Calls:
    """SGLang widens the target's logits. Its dense q may be in any form, whatever the model is."""
    edited = (own for own in EDITED_CHAINS if Feature.SAMPLED_DRAFTS not in own)
    for features in (*EXACT_CHAINS, *edited, *MATCHED_TREES):
        yield "verify", features, _packing("float32", size)
        if Feature.SAMPLED_DRAFTS in features:
            yield "verify", features, Packing.ANY_ROW


# Each engine has a module of its own name, beside those of its calls.
ENGINES = {"vllm": _calls_in_vllm, "sglang": _calls_in_sglang}


def artifacts_in(engine: str, target: Target, dtypes: Iterable[str], size: int) -> list[Artifact]:
    """For models of these dtypes, whose vocabulary has this size."""
    calls = [call for dtype in dtypes for call in ENGINES[engine](dtype, size)]
    modules = dict.fromkeys([engine, *(module for module, _, _ in calls)])
    generals = (c for module in modules if module in VARIANTS for c in VARIANTS[module].generals())
    tuned = (VARIANTS[module].variant(features, packing) for module, features, packing in calls)
    cubins = () if target.arch is None else dict.fromkeys((*generals, *tuned))
    return [*map(MODULES.__getitem__, modules), *cubins]
