"""`fast-transformers bench`: the time and memory of attention types, beside PyTorch's SDPA."""

import json
from contextlib import closing
from dataclasses import asdict, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Column, Table

from .. import backends
from .._support.options import nearest_match
from .._support.values import MaskError
from ..attention_registry import AttentionRegistry
from ._arguments import BIDIRECTIONAL_TYPES, CAUSAL_TYPES
from ._machine import backend_on, find_device
from ._plot import check_destination, save_plot
from ._sweep import Result, sweep
from ._terminal import BadArgument, harmless, progress_bar
from ._workload import SDPA, Workload


def run(
    types: list[str] | None,
    lengths: list[int],
    time_limit: float,
    as_json: bool,
    plot: Path | None,
    **options: Any,
) -> None:
    workload = Workload(**options)
    backend = _backend(workload)
    names = list(dict.fromkeys(types or (CAUSAL_TYPES if workload.causal else BIDIRECTIONAL_TYPES)))
    for name in names:
        _check_type(name, workload)
    if plot:
        check_destination(plot)

    results = _measure_all(workload, [SDPA, *names], sorted(set(lengths)), time_limit)
    caption = _caption(workload, backend)
    try:
        if as_json:
            machine = {"backend": backend, "threads": torch.get_num_threads()}
            settings = asdict(workload) | machine | {"torch": torch.__version__}
            print(json.dumps(settings | {"results": [r._asdict() for r in results]}, indent=2))
        else:
            print(caption)
            Console(markup=False, emoji=False, highlight=False).print(table(results))
    finally:  # A closed pipe should not cost the plot.
        if plot:
            save_plot(results, caption, plot)


def _backend(workload: Workload) -> str:
    default = backend_on(find_device(workload.device), getattr(torch, workload.dtype))
    if workload.backend in (None, "portable"):
        return workload.backend or default
    if reason := backends.load(workload.backend).unavailable():
        raise BadArgument(f"--backend {workload.backend} is unavailable, because {reason}")
    return default if default.startswith(workload.backend) else workload.backend


def _check_type(name: str, workload: Workload) -> None:
    """Both sides must be causal or neither, for the comparison to mean anything."""
    # conditional-full only switches between two other types.
    known = set(AttentionRegistry.keys) - {"conditional-full"}
    if name not in known:
        raise BadArgument(f"--types has no attention {name!r}. {nearest_match(name, known)}")
    if AttentionRegistry[name][0].always_causal and not workload.causal:
        raise BadArgument(f"{name} attention is always causal: add --causal")
    tiny = replace(workload, batch=1, heads=1, width=2, device="cpu", train=False)
    try:
        replace(tiny, local_context=2, clusters=2, topk=2).prepare(name, 4)()
    except MaskError as error:
        raise BadArgument(f"{name} attention cannot be causal: leave out it or --causal") from error


def _measure_all(
    workload: Workload, names: list[str], lengths: list[int], time_limit: float
) -> list[Result]:
    results = []
    with progress_bar() as bar:
        task = bar.add_task("", total=len(names) * len(lengths))
        for name in names:
            with closing(sweep(workload, name, lengths, time_limit)) as measured:
                for length in lengths:
                    bar.update(task, description=f"{name}, {length:,} tokens", refresh=True)
                    results.append(next(measured))
                    bar.advance(task)
    return results


def _caption(w: Workload, backend: str) -> str:
    passes = "forward and backward" if w.train else "forward"
    threads = f", threads: {torch.get_num_threads()}" if w.device == "cpu" else ""
    return (
        f"{'causal' if w.causal else 'non-causal'} attention, {passes}, "
        f"N={w.batch} H={w.heads} E={w.width}, {w.dtype}\n"
        f"backend: {backend}, device: {w.device}{threads}, torch: {torch.__version__}"
    )


def table(results: list[Result]) -> Table:
    """One section for each length."""
    headers = "length", "attention", "time, ms", "speed vs SDPA", "peak, MiB"
    columns = [
        Column(header, justify="left" if header == "attention" else "right", overflow="fold")
        for header in headers
    ]
    shown = Table(*columns, box=box.HORIZONTALS)
    reference = {r.length: r.seconds for r in results if r.attention == SDPA}
    for length, rows in groupby(sorted(results, key=lambda r: r.length), lambda r: r.length):
        for row in rows:
            shown.add_row(f"{length:,}", row.attention, *_figures(row, reference[length]))
        shown.add_section()
    return shown


def _figures(result: Result, reference: float | None) -> list[str]:
    if result.seconds is None:
        return [harmless(f"skipped: {result.skipped}")]
    return [
        f"{1000 * result.seconds:,.3f}"
        if result.seconds < 1e-3
        else f"{1000 * result.seconds:,.1f}",
        "-" if reference is None else f"{reference / result.seconds:,.2f}x",
        "-" if result.peak_bytes is None else f"{result.peak_bytes / 2**20:,.1f}",
    ]
