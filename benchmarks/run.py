"""Our time and peak memory on a CPU beside the fastest peer's, once both give the same result."""

import argparse
import multiprocessing
import os
import runpy
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import torch
from machine import Timer, fma_timer, in_turns, print_table
from works import ORIGINAL, Row, Side, agree

ROOT = Path(__file__).parent.parent
# By path, because in the original's process our package cannot be imported.
MEASURE = runpy.run_path(str(ROOT / "src/fast_transformers/cli/_measure.py"))
_held: dict[str, Any] = {}


def _start(threads: int, library: Path | None) -> None:
    torch.set_num_threads(threads)
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Or onnxruntime reports to its makers.
    if library:  # Ahead of the import hook of an editable install.
        sys.path.insert(0, str(library))
        sys.meta_path.insert(0, PathFinder)


def _prepare(side: Side) -> list[Any]:
    results = [x.float().numpy() for x in side(exact=True)()]
    _held["work"] = side(exact=False)
    _held["work"]()
    return results


def _measure(quantity: str) -> Any:
    time.sleep(0.1)  # The other process's threads spin for a while after their last task.
    return MEASURE[quantity](_held["work"])


class Contender:
    """One side of a row, in a fresh process, so that no side warms another's allocator."""

    def __init__(self, side: Side, threads: int, library: Path | None = None) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch"])  # Its import takes longer than most rows.
        self.process = ProcessPoolExecutor(1, context, _start, (threads, library))
        self.results = self.process.submit(_prepare, side).result()

    def measure(self, quantity: str) -> Any:
        return self.process.submit(_measure, quantity).result()


def compare(row: Row, args: argparse.Namespace, limit: Timer) -> list[list[str]]:
    """The lines of one row."""
    ours = Contender(row.ours, args.threads)
    peers, libraries = {}, {ORIGINAL: args.original}
    for name, side in row.peers.items():
        if name not in libraries or (libraries[name] / "fast_transformers").is_dir():
            with suppress(ModuleNotFoundError):
                peers[name] = Contender(side, args.threads, libraries.get(name))
    for name, peer in peers.items() if row.same_result else ():
        agree(f"{row.name} against {name}", ours.results, peer.results)
    sides = [ours, *peers.values()]
    timers = [partial(x.measure, "seconds") for x in sides]
    # The limit takes its turn too, since on a shared host it moves by a third within minutes.
    ours_time, *times = in_turns([*timers, limit] if row.operations else timers, args.rounds)
    share = f"{row.operations * times.pop() / ours_time:.0%}" if row.operations else ""
    ours_peak, *peaks = (x.measure("peak_bytes") for x in sides)
    for side in sides:
        side.process.shutdown()
    judged = row.quality(ours.results) if row.quality else share
    cells = [row.name, _milliseconds(ours_time), _mebibytes(ours_peak), judged]
    if not peers:
        return [[*cells, "not installed"]]
    ranked, lines = sorted(zip(times, peers, peaks, strict=True)), []
    for taken, name, peak in ranked if row.every_peer else ranked[:1]:
        quality = [row.quality(peers[name].results)] if row.quality else []
        ratio = f"{taken / ours_time:.2f}×"
        lines.append([*cells, name, _milliseconds(taken), _mebibytes(peak), *quality, ratio])
    return lines


def all_rows() -> list[Row]:
    files = sorted(Path(__file__).with_name("rows").glob("*.py"))
    return [row for file in files for row in import_module(f"rows.{file.stem}").ROWS]


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.{3 if seconds < 1e-3 else 1 if seconds < 0.1 else 0}f}"


def _mebibytes(size: int | None) -> str:
    return "" if size is None else f"{size / 2**20:,.0f}"


def main() -> None:
    from fast_transformers.backends import native

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the rows whose name holds one of these")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--original", type=Path, default=ROOT / "build/peers", help="where `make peers` put it"
    )
    args = parser.parse_args()
    rows = [row for row in all_rows() if any(word in row.name for word in args.words or [""])]
    if not rows or min(args.threads, args.rounds) < 1:
        parser.error("give words from the rows' names, and at least 1 thread and 1 round")
    if reason := native.unavailable():
        raise SystemExit(f"The native back end is unavailable: {reason}.")

    limit = fma_timer(args.threads)
    title = (
        f"torch {torch.__version__}, {native.instruction_set()}, {args.threads} threads, "
        f"FMA limit {1e-9 / in_turns([limit], 5)[0]:.0f} GFLOP/s"
    )
    plain = "Work", "ms", "MiB", "Of limit", "Peer", "Its ms", "Its MiB", "Ratio"
    judged = "Work", "ms", "MiB", "Quality", "Peer", "Its ms", "Its MiB", "Its quality", "Ratio"
    for columns in plain, judged:
        if part := [row for row in rows if (row.quality is None) == (columns is plain)]:
            print_table(title, columns, partial(compare, args=args, limit=limit), part)


if __name__ == "__main__":
    main()
