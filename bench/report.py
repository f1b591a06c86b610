"""The Markdown table and the figure."""

import platform
import re
from pathlib import Path

from bench.contest import CORES
from towercore._kernels.runtime import active_isa

HEADER = (
    "| work | fastest peer | peer | towercore | ratio | target | share of limit |\n"
    "|---|---|--:|--:|--:|--:|--:|"
)
MAX_TAIL = 2  # On a busy machine, the 90th percentile may be this many times the peer's.


def machine() -> str:
    """Name the CPU and the instruction set that the figures belong to."""
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{next(iter(names), platform.machine())}, {CORES} cores, {active_isa()}"


def quantity(value, unit):
    if not unit:
        return f"{value:.2g}"
    if unit == "B":
        return f"{value / 1e6:.1f} MB"
    for scale, name in [(1e-6, "us"), (1e-3, "ms")]:
        if value < 999.5 * scale:
            return f"{value / scale:.3g} {name}"
    return f"{value:.3g} s"


def target_of(row, score):
    if row.bandwidth_bound and score.limit is not None:
        return min(row.target, 0.9 * score.theirs / score.limit)
    return row.target


def line(row, score):
    ratio, target = score.theirs / score.ours, target_of(row, score)
    goal = "" if target is None else f"{target:.3g}x"
    if target != row.target:
        goal += f" (90% of limit; else {row.target}x)"
    if target is not None and ratio < target:
        goal += " **missed**"
    if score.tail is not None:
        goal += f"; p90 {score.tail:.2f}x the peer's" + " **missed**" * bool(score.tail > MAX_TAIL)
    if score.p99 is not None:
        goal += "; p99 {1} against {0}".format(*(quantity(each, "s") for each in score.p99))
    cells = [
        row.name,
        score.peer,
        quantity(score.theirs, score.unit),
        quantity(score.ours, score.unit),
        f"{ratio:.2f}x",
        goal,
        "" if score.limit is None else f"{score.limit / score.ours:.0%}",
    ]
    return f"| {' | '.join(cells)} |"


def draw(results, path):
    """Plot throughput against size, from pairs of a row that has a ``point`` and its score."""
    from matplotlib.figure import Figure

    works = list(dict.fromkeys(row.point[0] for row, _ in results))
    figure = Figure(figsize=(3.2 * len(works), 3.4), layout="constrained")
    panels = figure.subplots(1, len(works), sharey=True, squeeze=False)[0]
    curves = [
        ("limit", "bare C loop", {"color": "0.6", "linestyle": "--"}),
        ("theirs", "faster of NumPy and PyTorch", {"color": "tab:orange", "marker": "s"}),
        ("ours", "towercore", {"color": "tab:blue", "marker": "o"}),
    ]
    for work, panel in zip(works, panels, strict=True):
        points = [(row.point[1], score) for row, score in results if row.point[0] == work]
        for field, label, style in curves:
            rates = [size / getattr(score, field) / 1e9 for size, score in points]
            panel.loglog([size for size, _ in points], rates, label=label, markersize=3, **style)
        panel.set_xticks([64, 1 << 14, 1 << 22, 1 << 30], ["64 B", "16 KiB", "4 MiB", "1 GiB"])
        panel.set(title=work, xlabel="size of the input")
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("GB/s")
    panels[0].legend(fontsize="small", loc="lower right")
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)
