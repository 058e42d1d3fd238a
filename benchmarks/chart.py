"""The benchmark's chart: time beside today's ways, and memory at each size."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.contests import Contest
from benchmarks.survey import Timing


def draw(contests: Sequence[Contest], timings: Sequence[Timing], path: Path) -> None:
    """Write the chart to an SVG file. It shows our slowest run, and our rival's fastest."""
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    time, memory = figure.subplots(1, 2)
    theirs = [min(cost.seconds for cost in each.theirs) for each in contests]
    ours = [max(cost.seconds for cost in each.ours) for each in contests]
    for offset, seconds, label, colour in (
        (-0.2, theirs, "today's way, best run", "#999999"),
        (0.2, ours, "hf-gpt2-port, verified, worst run", "#0072b2"),
    ):
        places = [row + offset for row in range(len(contests))]
        time.bar_label(
            time.barh(places, seconds, 0.38, label=label, color=colour), fmt="%.1f", padding=2
        )
    time.set_yticks(range(len(contests)), [each.name for each in contests])
    time.invert_yaxis()
    time.set(xlabel="seconds, whole process", xmargin=0.1)
    time.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    for command in ("convert", "export", "score"):
        peaks: dict[str, int] = {}
        for each in timings:
            if each.job.name.startswith(command) and not each.job.holds_model:
                peaks[each.size] = max(peaks.get(each.size, 0), each.cost.megabytes)
        memory.plot(list(peaks), list(peaks.values()), "o-", label=command)
    memory.set(ylabel="worst peak private memory, MB", xlabel="parameters", ylim=(0, 1100))
    memory.legend(loc="lower right", ncols=3, frameon=False)
    for axes in (time, memory):
        axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
