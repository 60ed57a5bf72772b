"""Draws a run's chain, tree and served rows: ours, the fastest peer and the memory floor."""

from pathlib import Path
from typing import Any

from .chains import SERVED, SERVED_MODES, served_name

MODES = {
    "greedy": "greedy",
    "temp": "temperature",
    "top-p": "top-p",
    "top-k+p": "top-k and top-p",
    "q temp": "sampled drafts",
    "q top-k+p": "sampled drafts, filters",
    "q block": "sampled drafts, block rule",
}
JOBS = {f"chain {mode}": f"4 drafts, {words}" for mode, words in MODES.items()}
JOBS |= {f"tree {mode}": f"32-node tree, {MODES[mode]}" for mode in ("greedy", "temp")}

# A grid has a panel for each title, and in it a line for each label, which shows the case named.
Grid = dict[str, dict[str, str]]
GRIDS: dict[str, Grid] = {
    "A poor drafter, 128,256 tokens in bfloat16": {
        f"batch of {batch}": {label: f"{job} B={batch}" for job, label in JOBS.items()}
        for batch in (1, 8, 64, 256)
    },
    "Good drafters, with B requests of K drafts over V tokens": {
        MODES[mode]: {served_name(*each): f"served {mode} {served_name(*each)}" for each in SERVED}
        for mode in SERVED_MODES
    },
}
OURS, PEER, FLOOR = "#0b6bcb", "#c4561d", "#555555"


def _draw_line(panel: Any, line: int, row: dict[str, Any]) -> None:
    ours = row["us"]["ours"]
    peer = ours * row["speedup"]
    panel.plot([row["floor"], max(ours, peer)], [line, line], color="#dddddd", zorder=0)
    panel.plot(row["floor"], line, "|", color=FLOOR, ms=11, mew=2, label="memory floor")
    panel.plot(peer, line, "s", color=PEER, ms=6, label="fastest peer")
    panel.plot(ours, line, "o", color=OURS, ms=6, label="specdec_jit")
    times = f"{row['speedup']:.{2 if row['speedup'] < 2 else 1}f}\N{MULTIPLICATION SIGN}"
    panel.annotate(times, (max(ours, peer), line), (6, -3), textcoords="offset points", fontsize=8)


def _draw_grid(figure: Any, grid: Grid, rows: dict[str, Any]) -> None:
    panels = figure.subplots(1, len(grid), sharey=True)
    for panel, (title, cases) in zip(panels, grid.items(), strict=True):
        for line, case in enumerate(cases.values()):
            if "speedup" in rows.get(case, {}):
                _draw_line(panel, line, rows[case])
        panel.set_title(title, fontsize=10)
        panel.set_xscale("log")
        panel.xaxis.set_major_formatter("{x:g}")
        panel.xaxis.set_minor_formatter("")
        panel.set_xlim(right=panel.get_xlim()[1] * (panel.dataLim.x1 / panel.dataLim.x0) ** 0.35)
        panel.set_yticks(range(len(cases)), cases, fontsize=9)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()


def draw(run: dict[str, Any], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 7.2), layout="constrained")
    figure.subfigures(len(GRIDS), height_ratios=[len(JOBS) + 2, len(SERVED) + 2])
    for part, (title, grid) in zip(figure.subfigs, GRIDS.items(), strict=True):
        part.suptitle(title, x=0.01, ha="left", fontweight="bold", fontsize=11)
        _draw_grid(part, grid, run["cases"])
    marks, names = figure.axes[0].get_legend_handles_labels()
    if not marks:
        raise ValueError("the run has no chain or tree case with a batch of 1 and a peer")
    figure.legend(marks[2::-1], names[2::-1], loc="outside upper right", ncols=3, frameon=False)
    figure.supxlabel(f"microseconds per call on an {run['device']} (less is better)", fontsize=10)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "specdec_jit"}):
        figure.savefig(
            path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else {}
        )
