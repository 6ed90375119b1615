"""The picture of `bench --plot`. Matplotlib is optional, so it is imported late."""

import math
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ._sweep import Result
from ._terminal import BadArgument, Failure
from ._workload import SDPA

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SUFFIXES = ".png", ".svg", ".pdf"
# Okabe and Ito's colours, which stay apart for the colour-blind. Markers differ too.
_COLOURS = "#D55E00", "#0072B2", "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#888888"
_MARKERS = "os^vDP*<>h"


def check_destination(path: Path) -> None:
    """Fail now rather than after the measurements. The file stays as it is."""
    if find_spec("matplotlib") is None:
        raise Failure("--plot needs the [plot] extra: pip install matplotlib")
    if path.suffix.lower() not in _SUFFIXES:
        raise BadArgument(f"--plot is {path}, but must end in one of {', '.join(_SUFFIXES)}")
    try:
        existed = path.exists()
        path.open("ab").close()
        if not existed:
            path.resolve().unlink()
    except OSError as error:
        raise Failure(f"cannot write {path}: {error.strerror}") from error


def save_plot(results: list[Result], caption: str, path: Path) -> None:
    try:
        draw(results, caption).savefig(path, dpi=150)
    except OSError as error:
        raise Failure(f"cannot write {path}: {error.strerror}") from error


def draw(results: list[Result], caption: str) -> "Figure":
    """Time and peak memory against length, log-log, with a line for each attention."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.8), layout="constrained")
    figure.suptitle(caption[0].upper() + caption[1:], fontsize=11)
    time, memory = figure.subplots(1, 2, sharex=True)
    styles = zip(cycle(_COLOURS), cycle(_MARKERS))
    for name in dict.fromkeys(r.attention for r in results):
        rows = [r for r in results if r.attention == name]
        skipped = [r.length for r in rows if r.skipped]
        colour, marker = ("black", "x") if name == SDPA else next(styles)
        style = {
            "color": colour,
            "marker": marker,
            "markerfacecolor": "none",  # Lines that coincide stay visible.
            "linestyle": "--" if name == SDPA else "-",
            "zorder": 3 if name == SDPA else 2,
            "label": f"{name} (skipped from {skipped[0]:,})" if skipped else name,
        }
        for axes, values in (
            (time, {r.length: r.seconds * 1000 for r in rows if r.seconds}),
            (memory, {r.length: r.peak_bytes / 2**20 for r in rows if r.peak_bytes}),
        ):
            axes.plot(list(values), list(values.values()), **style)
    _label(time, "time per call (ms)")
    _label(memory, "peak memory beyond the inputs (MiB)")
    figure.legend(handles=list(time.lines), loc="outside right center", frameon=False)
    return figure


def _label(axes: Any, quantity: str) -> None:
    axes.set(xlabel="sequence length (tokens)", ylabel=quantity)
    values = [y for line in axes.lines for y in line.get_ydata()]
    if not values:
        axes.set_yticks([])
        axes.text(0.5, 0.5, "not measured", ha="center", transform=axes.transAxes)
        return
    axes.set_xscale("log", base=2)
    axes.set_yscale("log")
    # Whole decades, so that at least two ticks have a label.
    lowest, highest = math.log10(min(values) / 1.1), math.log10(max(values) * 1.1)
    axes.set_ylim(10.0 ** math.floor(lowest), 10.0 ** math.ceil(highest))
    axes.xaxis.get_major_locator().set_params(numticks=7)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.yaxis.set_major_formatter("{x:,g}")
    axes.yaxis.set_minor_formatter("")
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
