"""What the processor can do at best, how works are timed against each other, and the table."""

import ctypes
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

Timer = Callable[[], float]


def fma_timer(threads: int) -> Timer:
    """Seconds per float32 operation when every thread does nothing but multiply-adds."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("fma_limit.cpp"), f"{folder}/limit.so"
        flags = ["-std=c++17", "-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True)
        loop = ctypes.CDLL(library).multiply_add
    loop.restype, loop.argtypes = ctypes.c_double, [ctypes.c_long, ctypes.c_void_p]

    def burst(_: int) -> float:
        return float(loop(50_000_000, ctypes.byref(ctypes.c_float(0))))

    def timer() -> float:
        time.sleep(0.1)  # The threads of the side before spin for a while after their last task.
        with ThreadPoolExecutor(threads) as pool:
            start = time.perf_counter()
            operations = sum(pool.map(burst, range(threads)))
            return (time.perf_counter() - start) / operations

    return timer


def in_turns(timers: Sequence[Timer], rounds: int, patience: float = 10) -> list[float]:
    """Each timer's median. Taking turns exposes all of them to the same changes in load.

    After three rounds, none starts later than `patience` seconds.
    """
    deadline = time.perf_counter() + patience
    table: list[list[float]] = []
    while len(table) < rounds and (len(table) < 3 or time.perf_counter() < deadline):
        table.append([timer() for timer in timers])
    return [statistics.median(column) for column in zip(*table, strict=True)]


def print_table(
    title: str,
    columns: Sequence[str],
    measure: Callable[[Any], list[Any]],
    rows: Sequence[Any],
) -> None:
    """Prints as Markdown the line, or the lines, of each row. No thread draws the bar."""
    table = Table(*columns, title=title, box=box.MARKDOWN)
    try:
        for row in track(rows, "Measuring", auto_refresh=False, console=Console(stderr=True)):
            cells = measure(row)
            for line in cells if isinstance(cells[0], list) else [cells]:
                table.add_row(*line)
    finally:  # An interrupted run keeps its minutes of results.
        Console(width=220).print(table)
