"""Which log-probabilities a step's requests want, and the form in which SGLang hands them on."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any, NamedTuple

from torch import Tensor

from ...._types.logprobs import MOST_LISTED, Logprobs


class Scores(NamedTuple):
    """For each request, and each token that it may have emitted."""

    logprobs: Tensor
    top_logprobs: Tensor
    top_ids: Tensor


class Scoring:
    """Only for a tested release, as the trial does not compare log-probabilities."""

    def __init__(self) -> None:
        options = resolve_name("sglang.srt.runtime_context:get_exec")().deterministic
        # That mode promises a token's value the bits that SGLang gives it within a prompt.
        self._is_deterministic: bool = options.enable_deterministic_inference
        self._is_unscaled = resolve_name("sglang.srt.environ:envs").SGLANG_RETURN_ORIGINAL_LOGPROB

    def wanted_in(self, step: Any) -> "Wanted | None":
        """Return None if no request wants any, or if SGLang's code has to compute them."""
        batch = step.batch
        if not batch.return_logprob or self._is_deterministic:
            return None
        info, tops = batch.sampling_info, batch.top_logprobs_nums or [0]
        has_chosen_ids = any(own is not None for own in batch.token_ids_logprobs or ())
        if has_chosen_ids or max(tops) > min(MOST_LISTED, info.vocab_size // 2):
            return None
        is_raw = self._is_unscaled.get()
        if not (is_raw or info.facts.all_greedy) and any(map(_is_scaled_and_greedy, batch.reqs)):
            return None
        return Wanted(Logprobs(max(0, *tops), "raw" if is_raw else "scaled"), tops, info)


def _is_scaled_and_greedy(request: Any) -> bool:
    """Beside a request that samples, SGLang applies this one's temperature, and we do not."""
    settings = request.sampling_params
    return request.return_logprob and settings.top_k == 1 and settings.temperature != 1


class Wanted(NamedTuple):
    option: Logprobs
    tops: list[int]  # how many tokens each request lists
    sampling_info: object  # The accepts that prepare a graph get a stand-in for it.

    def commit(
        self, scores: Scores, stock: Callable[..., Any], step: Any, accept: Any, logits_output: Any
    ) -> Any:
        """Commit the step in SGLang's way, but with these scores in place of its own."""
        logits_output.next_token_logprobs = scores.logprobs
        if self.option.top:
            logits_output.next_token_top_logprobs_val = self._by_row(scores.top_logprobs)
            logits_output.next_token_top_logprobs_idx = self._by_row(scores.top_ids)
        step.batch.return_logprob = False
        try:
            return stock(step, accept, logits_output=logits_output)
        finally:
            step.batch.return_logprob = True

    def _by_row(self, lists: Tensor) -> Tensor | list[Tensor]:
        """SGLang reports a row whole, except to a request that lists nothing."""
        if {*self.tops} <= {0, self.option.top}:
            return lists.flatten(0, 1)
        return [row for own, top in zip(lists, self.tops, strict=True) for row in own[:, :top]]
