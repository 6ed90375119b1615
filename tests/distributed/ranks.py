"""Worker processes that stay in one gloo group and run whatever the tests send them."""

import importlib
import multiprocessing.connection
import os
import sys
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
PATIENCE = 60  # Seconds, after which a hang fails the test.


class Ranks:
    def __init__(self, size, rendezvous):
        self.size, self.rendezvous, self.starts = size, rendezvous, 0
        self.pipes, self.processes = [], []

    def start(self):
        context = multiprocessing.get_context("spawn")
        self.starts += 1
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = rank, self.size, f"file://{self.rendezvous}/{self.starts}", theirs
            self.processes.append(context.Process(target=serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.pipes, self.processes = [], []

    def run(self, size, case, *args, **kwargs):
        """Calls case(group, ...) on each of the last `size` ranks. It fails if any of them does."""
        if not self.processes:
            self.start()
        pipes = self.pipes[-size:]
        for pipe in pipes:
            pipe.send((size, case.__module__.split(".")[-1], case.__name__, args, kwargs))
        for ready in until_all_answer(pipes):
            failure = ready.recv() if ready else "A rank hangs."
            if failure:
                self.stop()  # The others may be waiting for this one.
                raise AssertionError(failure)


def until_all_answer(pipes):
    waiting = list(pipes)
    while waiting:
        ready = multiprocessing.connection.wait(waiting, PATIENCE)
        yield ready[0] if ready else None
        waiting.remove(ready[0])


def serve(rank, size, rendezvous, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    timeout = timedelta(seconds=PATIENCE)
    dist.init_process_group("gloo", rendezvous, timeout, world_size=size, rank=rank)
    # Smaller groups leave out rank 0, so that ranks in them differ from the global ones.
    groups = {n: dist.new_group(list(range(size - n, size))) for n in range(1, size)}
    while True:
        members, module, name, args, kwargs = pipe.recv()
        try:
            torch.manual_seed(0)
            case = getattr(importlib.import_module(f"distributed.{module}"), name)
            case(groups.get(members), *args, **kwargs)
            pipe.send(None)
        except BaseException:
            pipe.send(f"Rank {rank}: {traceback.format_exc()}")


def shard(x, lengths, group):
    """This rank's piece of an (N, L, ...) tensor."""
    return x.split(list(lengths), 1)[dist.get_rank(group)]
