"""Everything that this package compiles: its modules, and the variants of their kernels."""

from dataclasses import dataclass

from .._jit.spec import Artifact, Cubin, Module, Target
from . import abi

# A set of features is an int with some of these bits.
FEATURES, PACKINGS = abi.members("Feature"), abi.members("Packing")
_PACKING_NAMES = {value: name for name, value in PACKINGS.items()}
_STRIDE = abi.constant("kPackings")

EXACT_CHAINS, EDITED_CHAINS = abi.constant("kExactChains"), abi.constant("kEditedChains")
MATCHED_TREES, PROPOSAL = abi.constant("kMatchedTrees"), abi.constant("kProposal")
DESCRIPTION, _ANYTHING = abi.constant("kDescription"), abi.constant("kAnything")
EDITED_PROPOSAL, _CHILDREN = abi.constant("kEditedProposal"), FEATURES["children"]
SERVING = (*EXACT_CHAINS, *EDITED_CHAINS, DESCRIPTION)
_OTHERS = *MATCHED_TREES, *abi.constant("kRareCalls"), *abi.constant("kMarkedCalls")
_ALL_VERIFYING = (*SERVING, *_OTHERS, _ANYTHING)


@dataclass(frozen=True)
class Variants:
    """The variants of a module's kernel. The general one can serve the calls of all the others.

    The second launch that a `Logprobs` takes has variants of its own, and so a general one too.
    """

    module: str
    unit: str
    general_features: int
    tuned_features: tuple[int, ...]

    def cubin(self, number: int) -> Cubin:
        features, packing = divmod(number, _STRIDE)
        words = [name.removeprefix("uses_") for name, bit in FEATURES.items() if features & bit]
        if features == self.general_features:
            words = ["general"]
        if features == DESCRIPTION:
            words = ["logprobs"]
        return Cubin("_".join([self.module, *words, _PACKING_NAMES[packing]]), self.unit, number)

    def variant(self, features: int, packing: str) -> Cubin:
        return self.cubin(features * _STRIDE + PACKINGS[packing])

    def general(self, number: int = 0) -> Cubin:
        """The one that can serve in place of this variant."""
        describes = number // _STRIDE == DESCRIPTION
        return self.variant(DESCRIPTION if describes else self.general_features, "any_row")

    def generals(self) -> list[Cubin]:
        return list(dict.fromkeys(self.general(cubin.variant) for cubin in self.tuned()))

    def tuned(self) -> list[Cubin]:
        return [self.variant(own, packing) for own in self.tuned_features for packing in PACKINGS]


def _module(name: str, folder: str, backends: str | None = None) -> Module:
    bind, backends = f"{folder}/bind.cc", backends or folder
    return Module(name, (bind, f"{backends}/cpu.cc"), (bind, f"{backends}/cuda.cu"), "set_threads")


MODULES = {
    module.name: module
    for module in (
        _module("verify", "ops/verify"),
        _module("draft", "ops/draft", backends="ops/verify"),
        _module("propose", "ops/propose"),
        _module("head", "ops/head"),
        _module("drawn", "ops/drawn"),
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

VARIANTS = {
    variants.module: variants
    for variants in (
        Variants("verify", "ops/verify/kernel.cu", _ANYTHING, _ALL_VERIFYING),
        Variants("draft", "ops/verify/kernel.cu", _CHILDREN, (_CHILDREN,)),
        Variants("propose", "ops/propose/kernel.cu", EDITED_PROPOSAL, (PROPOSAL, EDITED_PROPOSAL)),
        Variants("vllm", "engines/vllm/kernel.cu", abi.constant("kAnyChain"), SERVING),
    )
}


def artifacts_for(target: Target) -> list[Artifact]:
    """All that a call on this target can need."""
    families = () if target.arch is None else VARIANTS.values()
    cubins = (cubin for family in families for cubin in (*family.generals(), *family.tuned()))
    return [*MODULES.values(), *dict.fromkeys(cubins)]
