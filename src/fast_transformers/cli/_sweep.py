"""Measures one attention at growing lengths, in a process of its own.

A kernel cannot be interrupted, but a process can be stopped. It also starts with no memory cached
by another attention, and if the system kills it, only its remaining lengths are lost.
"""

import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Generator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import torch

from ..backends import use_backend
from ._measure import peak_bytes, seconds
from ._workload import Workload


class Result(NamedTuple):
    attention: str
    length: int
    seconds: float | None = None
    peak_bytes: int | None = None
    skipped: str | None = None  # The reason.


def sweep(
    workload: Workload, attention: str, lengths: Sequence[int], time_limit: float
) -> Generator[Result, None, None]:
    """A result for each of the ascending lengths. Once one is skipped, so are the rest."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    worker = context.Process(target=_work, args=(workload, attention, lengths, sender), daemon=True)
    # The worker inherits this, and so leaves Ctrl-C to us even while it is starting.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        worker.start()
    finally:
        signal.signal(signal.SIGINT, handler)
    sender.close()

    def receive(timeout: float | None) -> Result | str | None:
        try:
            return receiver.recv() if receiver.poll(timeout) else f"over {time_limit:g} s"
        except EOFError:
            worker.join()
            return f"its process ended with status {worker.exitcode}"

    try:
        message = receive(None)  # Loading torch does not count against the limit.
        for length in lengths:
            if not isinstance(message, str):
                message = receive(time_limit)
            yield (
                message
                if isinstance(message, Result)
                else Result(attention, length, skipped=message)
            )
    finally:
        worker.kill()
        worker.join()
        receiver.close()


def _work(workload: Workload, attention: str, lengths: Sequence[int], sender: Connection) -> None:
    """Sends None when ready, then a Result for each length, or a reason to skip the rest."""
    threading.Thread(target=_end_with_parent, daemon=True).start()
    warnings.simplefilter("ignore")  # The command has shown them already.
    with suppress(OSError):  # If Linux must kill something after all, let it be this.
        Path("/proc/self/oom_score_adj").write_text("1000")
    device = torch.device(workload.device)
    try:
        with use_backend(workload.backend) if workload.backend else nullcontext():
            # Lazy imports and thread pools are not the attention's cost.
            replace(workload, batch=1, heads=2, width=16).prepare(attention, 256)()
            sender.send(None)
            for length in lengths:
                work = workload.prepare(attention, length)
                peak = peak_bytes(work, device)
                sender.send(Result(attention, length, seconds(work, device), peak))
                del work
    except (MemoryError, RuntimeError, ValueError) as error:  # Such as a refused size or dtype.
        sender.send("out of memory" if "allocate" in str(error) else str(error))


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
