"""The benchmark's chart: time beside today's ways, and memory at every size."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.measuring import Cost

Costs = Mapping[str, Mapping[str, Cost]]
BARS = {"theirs": ("today's way", "#999999"), "ours": ("hf-gpt2-port, verified", "#0072b2")}


def draw(jobs: Costs, sources: Costs, path: Path) -> None:
    """Write the chart to an SVG file."""
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    time, memory = figure.subplots(1, 2)
    for offset, (who, (label, colour)) in zip((-0.2, 0.2), BARS.items(), strict=True):
        places = [row + offset for row in range(len(jobs))]
        seconds = [costs[who].seconds for costs in jobs.values()]
        time.bar_label(
            time.barh(places, seconds, 0.38, label=label, color=colour), fmt="%.1f", padding=2
        )
    time.set_yticks(range(len(jobs)), list(jobs))
    time.invert_yaxis()
    time.set(xlabel="seconds, whole process", xmargin=0.1)
    time.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    for kind, costs in sources.items():
        memory.plot(list(costs), [cost.megabytes for cost in costs.values()], "o-", label=kind)
    memory.set(ylabel="peak private memory of convert, MB", xlabel="parameters", ylim=(0, 1100))
    memory.legend(loc="lower right", ncols=2, frameon=False)
    for axes in (time, memory):
        axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
