"""Everything that this package compiles: its modules, and the variants of their kernels."""

import enum
from dataclasses import dataclass
from pathlib import Path

from ._jit.spec import Artifact, Cubin, Module, Target

_PACKAGE = Path(__file__).resolve().parent
# A wheel holds the sources inside the package, and a checkout beside it.
SOURCES = _PACKAGE / "kernels_src"
if not SOURCES.is_dir():
    SOURCES = _PACKAGE.parent / "kernels_src"


class Feature(enum.IntFlag):
    """What a variant can do. It mirrors `Feature` in ops/verify/variant.h."""

    FIXED_DRAFTS = 1
    SAMPLED_DRAFTS = 2
    CHAINS = 4
    TREES = 8
    FILTERS = 16
    BLOCK_RULE = 32
    EVERY_RULE = 64
    CHILDREN = 128
    EDITS = 256
    LOGPROBS = 512
    SPARSE_DRAFTS = 1024
    PROPOSES = 2048


class Packing(enum.IntEnum):
    """The rows that a variant can read. It mirrors `Packing` in cuda/tiles/packing.h."""

    ANY_ROW = 0
    BFLOAT16 = 1
    FLOAT16 = 2
    RAGGED_BFLOAT16 = 3
    RAGGED_FLOAT16 = 4
    FLOAT32 = 5


_PACKINGS = 8  # kPackings in ops/verify/variant.h


@dataclass(frozen=True)
class Variants:
    """The variants of a module's kernel. The general one can serve the calls of all the others.

    The second launch that a `Logprobs` takes has variants of its own, and so a general one too.
    """

    module: str
    unit: str
    general_features: Feature
    tuned_features: tuple[Feature, ...]

    def cubin(self, number: int) -> Cubin:
        features, packing = Feature(number // _PACKINGS), Packing(number % _PACKINGS)
        words = [str(feature.name) for feature in Feature if feature in features]
        if features == self.general_features:
            words = ["general"]
        if Feature.LOGPROBS in features:
            words = ["logprobs"]
        return Cubin("_".join([self.module, *words, packing.name]).lower(), self.unit, number)

    def variant(self, features: Feature, packing: Packing) -> Cubin:
        return self.cubin(features * _PACKINGS + packing)

    def general(self, number: int = 0) -> Cubin:
        """The one that can serve in place of this variant."""
        describes = Feature.LOGPROBS in Feature(number // _PACKINGS)
        features = number // _PACKINGS if describes else self.general_features
        return self.variant(Feature(features), Packing.ANY_ROW)

    def generals(self) -> list[Cubin]:
        return list(dict.fromkeys(self.general(cubin.variant) for cubin in self.tuned()))

    def tuned(self) -> list[Cubin]:
        return [self.variant(own, packing) for own in self.tuned_features for packing in Packing]


def _module(name: str, folder: str, backends: str | None = None) -> Module:
    bind, backends = f"{folder}/bind.cc", backends or folder
    return Module(name, (bind, f"{backends}/cpu.cc"), (bind, f"{backends}/cuda.cu"), "set_threads")


MODULES = {
    module.name: module
    for module in (
        _module("verify", "ops/verify"),
        _module("draft", "ops/draft", backends="ops/verify"),
        _module("propose", "ops/propose"),
        _module("from_probs", "ops/from_probs"),
        _module("tree_utils", "ops/tree_utils"),
        _module("history", "ops/history"),
        _module("shards", "ops/shards"),
        _module("softmax", "ops/softmax"),
        _module("adapters", "engines/adapters"),
        _module("sglang", "engines/sglang"),
        _module("vllm", "engines/vllm"),
    )
}

# These are the sets that `features_of` in ops/verify/variant.h can return.
_FIXED_CHAINS = Feature.FIXED_DRAFTS | Feature.CHAINS
_SAMPLED_CHAINS = Feature.SAMPLED_DRAFTS | Feature.CHAINS
_SPARSE_CHAINS = Feature.SPARSE_DRAFTS | Feature.CHAINS
_FIXED_TREES = Feature.FIXED_DRAFTS | Feature.TREES
_SAMPLED_TREES = Feature.SAMPLED_DRAFTS | Feature.TREES
_SPARSE_TREES = Feature.SPARSE_DRAFTS | Feature.TREES
_ALL_OPTIONS = Feature.FILTERS | Feature.EVERY_RULE
EXACT_CHAINS = (
    *(
        drafts | filters
        for drafts in (
            _FIXED_CHAINS,
            _SAMPLED_CHAINS,
            _SAMPLED_CHAINS | Feature.BLOCK_RULE,
            _SPARSE_CHAINS,
        )
        for filters in (Feature(0), Feature.FILTERS)
    ),
    _SPARSE_CHAINS | Feature.BLOCK_RULE | Feature.FILTERS,
)
MATCHED_TREES = _FIXED_TREES, _FIXED_TREES | Feature.FILTERS
_OTHERS = (
    *MATCHED_TREES,
    *(own | _ALL_OPTIONS for own in (_FIXED_CHAINS, _FIXED_TREES, _SAMPLED_TREES, _SPARSE_TREES)),
)
_ANY_CHAIN = _FIXED_CHAINS | _SAMPLED_CHAINS | _SPARSE_CHAINS | _ALL_OPTIONS | Feature.EDITS
_ANYTHING = _ANY_CHAIN | Feature.TREES
EDITED_CHAINS = tuple(f | Feature.EDITS for f in EXACT_CHAINS if Feature.FILTERS in f)
_LOGPROBS = _FIXED_CHAINS | Feature.TREES | _ALL_OPTIONS | Feature.EDITS | Feature.LOGPROBS
SERVING = (*EXACT_CHAINS, *EDITED_CHAINS, _LOGPROBS)
PROPOSALS = Feature.PROPOSES | Feature.FILTERS, Feature.PROPOSES | Feature.FILTERS | Feature.EDITS

VARIANTS = {
    variants.module: variants
    for variants in (
        Variants("verify", "ops/verify/kernel.cu", _ANYTHING, (*SERVING, *_OTHERS, _ANYTHING)),
        Variants("draft", "ops/verify/kernel.cu", Feature.CHILDREN, (Feature.CHILDREN,)),
        Variants("propose", "ops/propose/kernel.cu", PROPOSALS[-1], PROPOSALS),
        Variants("vllm", "engines/vllm/kernel.cu", _ANY_CHAIN, SERVING),
    )
}


def artifacts_for(target: Target) -> list[Artifact]:
    """All that a call on this target can need."""
    families = () if target.arch is None else VARIANTS.values()
    cubins = (cubin for family in families for cubin in (*family.generals(), *family.tuned()))
    return [*MODULES.values(), *dict.fromkeys(cubins)]
