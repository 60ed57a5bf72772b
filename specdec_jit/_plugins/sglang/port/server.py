"""SGLang's hooks, and the scheduler in which they run."""

import functools
from collections.abc import Callable
from contextlib import suppress
from pkgutil import resolve_name
from typing import Any

import torch

from ...._jit.spec import OLDEST_ARCH
from ...core.engine import UNSET, Unsupported
from ...core.ranks import Groups
from . import names
from .calls import rule_of
from .drafting import Blocks, Chains, Pool
from .heads import DraftProcessors
from .logits import TargetProcessors

_CONTEXT, _HOOKS = "sglang.srt.runtime_context:", "sglang.srt.plugins.hook_registry:"

_resolve = functools.cache(resolve_name)


def _register(name: str, hook: Callable[..., Any], kind: str) -> None:
    target = name.replace(":", ".")
    resolve_name(_HOOKS + "HookRegistry").register(target, hook, resolve_name(_HOOKS + kind))


def around(name: str, hook: Callable[..., Any]) -> None:
    """The hook gets SGLang's own function, and then that function's arguments."""
    _register(name, hook, "HookType.AROUND")


def before_and_after_start(before: Callable[[Any], None], after: Callable[[Any], None]) -> None:
    """Both get the scheduler. Its draft model loads between them, and its KV cache comes later."""

    def start(stock: Callable[..., Any], scheduler: Any, *args: Any, **keywords: Any) -> Any:
        before(scheduler)
        result = stock(scheduler, *args, **keywords)
        after(scheduler)
        return result

    resolve_name(names.START)
    around(names.START, start)


def is_allowed() -> bool:
    allowed = resolve_name("sglang.srt.environ:envs").SGLANG_PLUGINS.get()
    return not allowed or "specdec_jit" in map(str.strip, allowed.split(","))


def sampling_group() -> Any:
    """The ranks that verify the same requests."""
    parallel = _resolve(_CONTEXT + "get_parallel")()
    has_dp_attention = _resolve("sglang.srt.layers.dp_attention:is_dp_attention_enabled")()
    return parallel.attn_tp_group if has_dp_attention else parallel.tp_group


def share_with_other_ranks(buffer: torch.Tensor) -> None:
    """As in SGLang, all ranks take the first one's draws. The callers of blocks do this too."""
    group = sampling_group()
    if group.world_size > 1:
        group.broadcast(buffer, src=0)


class Server:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self._algorithm = scheduler, scheduler.spec_algorithm
        if self._algorithm.is_none():
            raise Unsupported("it verifies drafts, and this server does not speculate", UNSET)
        parallel = resolve_name(_CONTEXT + "get_parallel")()
        self.groups: Groups = (
            [parallel.tp_group.cpu_group] if parallel.tp_group.world_size > 1 else []
        )
        self.is_first_rank: bool = parallel.tp_rank == 0
        self.vocabulary_size: int = scheduler.model_config.vocab_size
        self.device: str = scheduler.tp_worker.model_runner.device

    def around_warm_up(self, before: Callable[[], None], after: Callable[[], None]) -> None:
        """Its memory pools exist before, and the drafter's graphs are captured in between."""
        if (capture := getattr(self._scheduler, "init_all_cuda_graphs", None)) is None:
            return after()

        def capture_and_act(*args: Any, **keywords: Any) -> Any:
            before()
            result = capture(*args, **keywords)
            after()
            return result

        self._scheduler.init_all_cuda_graphs = capture_and_act

    def has_own_requests(self) -> bool:
        """True in the first of the ranks that verify the same requests."""
        group = sampling_group()
        return group.world_size == 1 or group.rank_in_group == 0

    def watch_acceptance(self, note: Callable[[list[int]], None]) -> None:
        """`note` gets each request's number of accepted drafts, once that is on the host."""
        worker = self._scheduler.draft_worker
        if (stock := getattr(worker, "on_verify_complete_cpu", None)) is None:
            return

        def note_and_go_on(num_correct_drafts_per_req: list[int], *args: Any, **more: Any) -> Any:
            note(num_correct_drafts_per_req)
            return stock(num_correct_drafts_per_req, *args, **more)

        worker.on_verify_complete_cpu = note_and_go_on

    def check(self) -> None:
        applied = resolve_name(_HOOKS + "HookRegistry")._patched
        wanted = names.ADJUST, names.STAGES, names.COMMIT, *names.ACCEPTS
        hooked = (name.replace(":", ".") for name in wanted)
        if missing := [name for name in hooked if name not in applied]:
            raise Unsupported(f"SGLang did not apply its hook to {', '.join(missing)}")
        is_cuda = self.device == "cuda" and not torch.version.hip
        if not is_cuda or torch.cuda.get_device_capability() < divmod(OLDEST_ARCH, 10):
            raise Unsupported(f"it needs an NVIDIA GPU from sm_{OLDEST_ARCH}", UNSET)
        if resolve_name(names.SPECULATIVE + "spec_utils:SIMULATE_ACC_LEN") > 0:
            raise Unsupported("it does not support SGLANG_SIMULATE_ACC_LEN", "Unset that variable")
        sampling_group()

    def verifies(self) -> bool:
        """Of a pipeline, only the last stage does."""
        return self._scheduler.draft_worker is not None

    def draft_processors(self) -> DraftProcessors | None:
        """Return None if the drafter is to keep its whole LM head, or has none."""
        with suppress(Exception):
            return DraftProcessors(self._scheduler)
        return None

    def target_processors(self) -> TargetProcessors | None:
        """Return None if some step could go from the logits to tokens without reaching a hook."""
        if self.kinds_of_drafts() not in (["chain"], ["tree"]) or not names.SGLANG.is_tested():
            return None
        graphs = resolve_name("sglang.srt.environ:envs").SGLANG_ENABLE_EAGLE_POST_VERIFY_CUDA_GRAPH
        if graphs.get() or resolve_name(_CONTEXT + "get_exec")().kernel.enable_nvidia_megakernel:
            return None
        return TargetProcessors.of(self._scheduler)

    def drafting(self, processors: DraftProcessors | None) -> tuple[Chains | Blocks, Pool] | None:
        """Return None if SGLang is to go on drawing its own drafts."""
        scheduler, kinds = self._scheduler, self.kinds_of_drafts()
        try:
            spec, parallel = (resolve_name(_CONTEXT + n)() for n in ("get_spec", "get_parallel"))
            # Sampled drafts would only lose where SGLang's own verification takes them as fixed.
            thresholds = (
                spec.speculative_accept_threshold_single,
                spec.speculative_accept_threshold_acc,
            )
            modules = scheduler.tp_worker.model_runner.model.modules()
            samples_shards = any(
                getattr(own, "_sharded_verify_temperature_keys", 0) for own in modules
            )
            # A pipeline verifies other batches between a batch's drafts and their verification.
            if thresholds != (1, 1) or samples_shards or parallel.pp_size > 1:
                return None
            if kinds == ["chain"]:
                return Chains(scheduler), Pool(scheduler)
            if "dflash" in kinds and processors is not None:
                return Blocks(scheduler, processors), Pool(scheduler)
        except Exception:
            names.SGLANG.log.debug("specdec_jit leaves the drafts to SGLang:", exc_info=True)
        return None

    def is_seeded(self) -> bool:
        """Whether the requests' seeds reach the verification."""
        options = resolve_name(_CONTEXT + "get_exec")().deterministic
        return options.enable_deterministic_inference and not self._algorithm.uses_block_verify()

    def rule(self) -> str:
        return rule_of(resolve_name(_CONTEXT + "get_spec")().speculative_use_block_verification)

    def kinds_of_drafts(self) -> list[str]:
        """Those that this server's algorithm can make."""
        algorithm, spec = self._algorithm, resolve_name(_CONTEXT + "get_spec")()
        if algorithm.is_ngram() or (spec.speculative_eagle_topk or 1) > 1:
            return ["tree"]
        if algorithm.is_dspark():
            return ["argmax dspark", "dspark"]
        if algorithm.uses_block_verify():
            return ["dflash", "selector"]
        return ["sampled chain" if spec.speculative_use_rejection_sampling else "chain"]
