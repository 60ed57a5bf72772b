"""Runs made-up steps through an engine's sampler and ours, as equal names do not prove equal rules.

Greedy requests must get the same tokens and log-probabilities. Sampled ones must keep the same
tokens and follow the same law. All draws are seeded, so an installation always gets one verdict.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, islice
from typing import Any, NamedTuple

import torch

from .engine import Unsupported

LIKELY = 10  # Only the first ids have any probability to speak of.
PROMPT, OUTPUT = [0, 1, 2], [2, 3, 3, 4]  # what each request has so far

Settings = dict[str, Any]  # under the names of the OpenAI API, as vLLM extends it

_GREEDY = {"temperature": 0.0}
_EDITS: list[Settings] = [
    {},
    {"repetition_penalty": 1.63},
    {"presence_penalty": 0.53},
    {"frequency_penalty": 0.37},
    {"logit_bias": {1: 0.71, 7: -0.43}},
    {"min_tokens": len(OUTPUT) + 1, "stop_token_ids": [0, 3, 5, 6, 9]},
    {"logit_bias": {2: 0.91}, "repetition_penalty": 1.31, "frequency_penalty": -0.29},
]
# In the made-up rows each of these filters cuts, and top-p before top-k would keep other tokens.
_FILTERS: list[Settings] = [
    {"temperature": 1.9, "top_k": 4, "top_p": 0.7},
    {"temperature": 1.3, "min_p": 0.4},
    {"temperature": 2.0, "top_p": 0.8},
    {"temperature": 0.7, "top_k": 3},
    {"temperature": 1.0},
]
_MOST_REQUESTS, _MOST_DEVIATIONS = 64, 5


class Step(NamedTuple):
    settings: list[Settings]
    logits: torch.Tensor  # [requests, 1 + drafts, V]
    draft_logits: torch.Tensor  # [drafts, V], for all requests
    samples_drafts: bool  # Otherwise they are the argmax.
    seed: int  # of the first request, and one more for each of the others
    wants_logprobs: bool = False

    def seeded_settings(self) -> list[Settings]:
        return [own | {"seed": seed} for seed, own in enumerate(self.settings, self.seed)]

    def drafts(self, temperatures: Sequence[float] | None = None) -> torch.Tensor:
        """Draw them at these temperatures, or else at those of the requests.

        A request at 0 gets the argmax of its own rows, so that its drafts often stand.
        """
        own = self.logits[:, :-1, :LIKELY].float().cpu()
        heat = own.new_tensor(temperatures or [x["temperature"] for x in self.settings])
        heat = heat.view(-1, 1, 1)
        noise = -_draws(self.seed, *own.shape).log().neg().log() * self.samples_drafts
        scores = self.draft_logits[:, :LIKELY].float().cpu() + noise * heat
        return own.where(heat == 0, scores).argmax(-1).to(self.logits.device)


class Outcome(NamedTuple):
    tokens: torch.Tensor  # [requests, 1 + drafts], padded with -1
    # For each of those tokens: what is reported of it, and what is reported of its row.
    of_tokens: torch.Tensor | None = None
    of_rows: torch.Tensor | None = None


class Trial(NamedTuple):
    run: Callable[[Step], Sequence[tuple[Outcome, Outcome]]]  # pairs of ours and the engine's
    like: torch.Tensor  # a row with the size, dtype and device of the engine's logits
    most_requests: int = _MOST_REQUESTS
    is_brief: bool = False

    def compare(
        self, drafts: int, samples_drafts: bool, more_edits: Sequence[Settings] = ()
    ) -> None:
        """Raises `Unsupported` at the first difference."""
        edits = [*_EDITS, *more_edits]
        rounds, trials = (2, 120) if self.is_brief else (_MOST_REQUESTS, 5120)
        # Each edit gets steps of its own, as one request can send a whole batch another way.
        self._rules([_GREEDY | own for own in edits for _ in range(rounds)], drafts, samples_drafts)
        filtered = [own | edit for own, edit in zip(_FILTERS, edits[::-1], strict=False)]
        self._rules([*_FILTERS, *filtered], drafts, samples_drafts)
        self._laws(trials, drafts, samples_drafts)

    def _rules(self, settings: list[Settings], drafts: int, samples_drafts: bool) -> None:
        """The likely tokens lie about as far apart as the edits move them, and are never tied."""
        shape = len(settings), drafts + 1, LIKELY
        heads = _draws(0, *shape).argsort() * 0.5 + _draws(1, *shape) * 0.4
        heads -= _draws(2, *shape[:2], 1) * 7  # as the repetition penalty depends on the sign
        if settings[0] == _GREEDY:
            heads[0, :, [5, 8]] = 6.0  # a tie
        for step in self._steps(settings, heads, heads[-1, :-1], samples_drafts):
            for ours, stock in self.run(step._replace(wants_logprobs=True)):
                for n, own in enumerate(step.settings):
                    if difference := _difference(ours, stock, n, own["temperature"] == 0):
                        raise Unsupported(f"it gives other {difference} under {own}")

    def _laws(self, trials: int, drafts: int, samples_drafts: bool) -> None:
        """Every row is the same, so under an exact rule so is the law of every token."""
        settings = list(islice(cycle(_FILTERS), trials))
        head = torch.tensor([0.3, 2.0, -0.5, 1.1, 0.0, 1.6, -0.9, 0.7, -1.4, -2.0], device="cpu")
        guesses = torch.stack([head.roll(4 - 2 * depth) for depth in range(drafts + 1)])[:-1]
        steps = self._steps(settings, head.expand(trials, drafts + 1, -1), guesses, samples_drafts)
        pairs = [pair for step in steps for pair in self.run(step)]
        texts = [torch.cat([own.tokens for own in side]).cpu() for side in zip(*pairs, strict=True)]
        for n, own in enumerate(_FILTERS):
            if _deviations(*(text[n :: len(_FILTERS)] for text in texts)) > _MOST_DEVIATIONS:
                raise Unsupported(f"it samples from another distribution under {own}")

    def _steps(
        self, settings: list[Settings], heads: torch.Tensor, guesses: torch.Tensor, samples: bool
    ) -> Iterator[Step]:
        count, draft_logits = min(self.most_requests, _MOST_REQUESTS), self._rows(guesses)
        for start in range(0, len(settings), count):
            own = slice(start, start + count)
            yield Step(settings[own], self._rows(heads[own]), draft_logits, samples, start)

    def _rows(self, heads: torch.Tensor) -> torch.Tensor:
        padding = 0, len(self.like) - LIKELY
        return torch.nn.functional.pad(heads.to(self.like), padding, value=-60)


def _draws(seed: int, *shape: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.rand(shape, generator=generator, device="cpu", dtype=torch.float32)


def _difference(ours: Outcome, stock: Outcome, request: int, is_greedy: bool) -> str:
    """The samplers draw different tokens, so compare only the places that both have reached."""
    a, b = ours.tokens[request], stock.tokens[request]
    if is_greedy and not torch.equal(a, b):
        return "greedy tokens"
    reached = (a >= 0) & (b >= 0)
    for own, theirs, where in zip(ours[1:], stock[1:], (reached & (a == b), reached), strict=True):
        if own is None or theirs is None:
            continue
        if not torch.allclose(own[request][where], theirs[request][where], rtol=1e-4, atol=1e-3):
            return "log-probabilities"
    return ""


def _deviations(*texts: torch.Tensor) -> float:
    """By how many standard deviations the two frequencies of any token differ."""
    a, b = (x[x >= 0].clamp(max=LIKELY).bincount(minlength=LIKELY + 1) for x in texts)
    pooled = (a + b) / (a + b).sum()
    variance = pooled * (1 - pooled) * (1 / a.sum() + 1 / b.sum())
    return float(((a / a.sum() - b / b.sum()).abs() / variance.sqrt().clamp(min=1e-9)).max())
