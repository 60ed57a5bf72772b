"""Draws a run's chain and tree rows: ours, the fastest peer and the memory floor."""

from pathlib import Path
from typing import Any

JOBS = {
    "chain greedy": "4 drafts, greedy",
    "chain temp": "4 drafts, temperature",
    "chain top-p": "4 drafts, top-p",
    "chain top-k+p": "4 drafts, top-k and top-p",
    "chain q temp": "4 sampled drafts, temperature",
    "chain q top-k+p": "4 sampled drafts, top-k and top-p",
    "chain q block": "4 sampled drafts, block rule",
    "tree greedy": "32-node tree, greedy",
    "tree temp": "32-node tree, temperature",
}
BATCHES = (1, 8, 64)
OURS, PEER, FLOOR = "#0b6bcb", "#c4561d", "#555555"


def draw(run: dict[str, Any], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9.5, 3.9), layout="constrained")
    panels = figure.subplots(1, len(BATCHES), sharey=True)
    for panel, batch in zip(panels, BATCHES, strict=True):
        for line, job in enumerate(JOBS):
            row = run["cases"].get(f"{job} B={batch}", {})
            if "speedup" not in row:
                continue
            ours = row["us"]["ours"]
            peer = ours * row["speedup"]
            panel.plot([row["floor"], peer], [line, line], color="#dddddd", zorder=0)
            panel.plot(row["floor"], line, "|", color=FLOOR, ms=11, mew=2, label="memory floor")
            panel.plot(peer, line, "s", color=PEER, ms=6, label="fastest peer")
            panel.plot(ours, line, "o", color=OURS, ms=7, label="specdec_jit")
            times = f"{row['speedup']:.1f}\N{MULTIPLICATION SIGN}"
            panel.annotate(times, (peer, line), (7, -3), textcoords="offset points", fontsize=8)
        panel.set(title=f"batch of {batch}", xscale="log")
        panel.xaxis.set_major_formatter("{x:g}")
        panel.xaxis.set_minor_formatter("")
        panel.margins(x=0.2)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(JOBS)), JOBS.values())
    panels[0].invert_yaxis()
    marks, names = panels[0].get_legend_handles_labels()
    if not marks:
        raise ValueError("the run has no chain or tree case with a batch of 1 and a peer")
    figure.legend(marks[2::-1], names[2::-1], loc="outside upper right", ncols=3, frameon=False)
    figure.supxlabel(f"microseconds per call on an {run['device']} (less is better)", fontsize=10)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "specdec_jit"}):
        figure.savefig(
            path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else {}
        )
