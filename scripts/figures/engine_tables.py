"""The tables of what `python -m specdec_jit bench` and benchmark_transformers.py have measured."""

from statistics import mean, median
from typing import Any

from specdec_jit._bench.lineup import Figures
from specdec_jit._bench.report import Results, gain

from .table import Table, slashed

_ENGINES = {"vllm": "vLLM", "sglang": "SGLang"}
_HEADLINES = [
    ("8b", "the 8B shape with **made-up weights**, at batches of 1 / 32 / 128", "top-k+p"),
    ("trained", "a **trained** 135M model, at a batch of 128", "chat"),
]
BENCHES = [f"{engine}-{kind}" for engine in _ENGINES for kind, *_ in _HEADLINES]
_OF_STEPS = {"step_ms": ("Step ms", ".2f"), "gpu_us": ("GPU µs", ".0f")}
_OF_ROUNDS = {"tokens_per_step": ("Tokens a step", ".2f"), "tokens_per_s": ("Tokens/s", ".0f")}


def condensed(results: Results) -> Results:
    """Keep the figures of each round, but only the medians of the steps."""

    def kept(figures: Figures) -> Figures:
        of_rounds = {name: figures[name] for name in _OF_ROUNDS}
        return of_rounds | {name: [median(figures[name])] for name in _OF_STEPS if name in figures}

    return {
        case: {name: kept(own) for name, own in variants.items()}
        for case, variants in results.items()
    }


def _gain(variants: dict[str, Figures], over: str = "stock") -> tuple[float, float]:
    return gain(variants[over]["tokens_per_s"], variants["plugin"]["tokens_per_s"])


def _line(case: str, variants: dict[str, Figures]) -> dict[str, str]:
    cells = {
        title: slashed((mean(own[name]) for own in variants.values()), form)
        for name, (title, form) in (_OF_STEPS | _OF_ROUNDS).items()
        if name in variants["stock"]
    }
    for other in ("stock", "best"):
        cells[f"Gain over {other}"] = "{:+.0f}% ± {:.1f}".format(*_gain(variants, other))
    return {"Case": case} | cells


def _headline(run: dict[str, Any]) -> Table:
    def gains(results: Results, sampling: str) -> str:
        chosen = (own for case, own in results.items() if case.split()[0] == sampling)
        return slashed((_gain(variants)[0] for variants in chosen), "+.0f") + "%"

    return [
        {"Model": model, "Requests": requests}
        | {name: gains(run[f"{engine}-{kind}"], sampling) for engine, name in _ENGINES.items()}
        for kind, title, sampled in _HEADLINES
        for model, requests, sampling in (
            (title, "temperature 0.7 with top-k and top-p", sampled),
            ("", "greedy", "greedy"),
        )
    ]


def _transformers(texts: str, rates: dict[str, float]) -> dict[str, str]:
    cells = {"Texts": texts, "Plain, tokens/s": f"{rates['plain']:.1f}"}
    for way, title in (("assistant", "With the assistant"), ("lookup", "With prompt lookup")):
        ratios = (rates[f"{whose} {way}"] / rates["plain"] for whose in ("their", "our"))
        cells[title] = slashed(ratios, ".2f")
    return cells


def tables(run: dict[str, Any]) -> dict[str, Table]:
    return {
        "transformers": [_transformers(*each) for each in run["transformers"].items()],
        "headline": _headline(run),
        **{
            f"{engine} 8b": [_line(*each) for each in run[f"{engine}-8b"].items()]
            for engine in _ENGINES
        },
        "trained": [
            _line(f"{name}, {case}", variants)
            for engine, name in _ENGINES.items()
            for case, variants in run[f"{engine}-trained"].items()
        ],
    }
