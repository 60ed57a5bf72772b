"""The table with which the benchmark ends."""

import operator
from statistics import mean, median, stdev

from .lineup import Figures

Results = dict[str, dict[str, Figures]]  # by case, and then by variant

_OF_STEPS = {
    "step_ms": ("step ms", "{:.2f}"),
    "gpu_us": ("sampler GPU µs", "{:.1f}"),
    "host_us": ("sampler host µs", "{:.0f}"),
    "launches": ("launches", "{:.0f}"),
}


def gain(stock: list[float], ours: list[float]) -> tuple[float, float]:
    """In percent: the mean over the rounds, and its standard error."""
    gains = [100 * (own / theirs - 1) for theirs, own in zip(stock, ours, strict=True)]
    return mean(gains), stdev(gains) / len(gains) ** 0.5


def table(results: Results) -> str:
    rows = [
        {"case": case, "engine": variant} | _cells(figures, next(iter(variants.values())))
        for case, variants in results.items()
        for variant, figures in variants.items()
    ]
    titles = {title: title for row in sorted(rows, key=len, reverse=True) for title in row}
    widths = {title: max(len(row.get(title, "")) for row in (titles, *rows)) for title in titles}
    lines = [
        "   ".join(row.get(title, "").ljust(width) for title, width in widths.items()).rstrip()
        for row in (titles, *rows)
    ]
    legend = "± is the standard deviation over the rounds, and for a gain its standard error."
    return "\n".join([*lines, legend])


def _cells(own: Figures, first: Figures) -> dict[str, str]:
    rates, lengths = own["tokens_per_s"], own["tokens_per_step"]
    cells = {
        "tokens/s": f"{mean(rates):.1f} ± {stdev(rates):.1f}",
        "tokens a step": f"{mean(lengths):.3f} ± {stdev(lengths):.3f}",
    }
    if own is not first:
        cells["gain in tokens/s"] = "{:+.1f}% ± {:.1f}".format(*gain(first["tokens_per_s"], rates))
        if same := list(map(operator.eq, own["greedy_texts"], first["greedy_texts"])):
            cells["same greedy texts"] = f"{sum(same)} of {len(same)}"
    for name, (title, form) in _OF_STEPS.items():
        if own.get(name):  # A short turn may have no step in which all its requests decode.
            cells[title] = form.format(median(own[name]))
    return cells
