"""How time and memory grow up to a million tokens, and whether extreme inputs cost time."""

from functools import partial

import torch
from machine import in_turns, print_table
from works import Work, random, work_of

from fast_transformers.cli._measure import peak_bytes, seconds
from fast_transformers.functional import delta_attention, linear_attention, softmax_attention

LONG, HEADS, WIDTH = 1_000_000, 2, 64
LINEAR_TIME = {
    "linear": linear_attention,
    "causal-linear": partial(linear_attention, causal=True),
    "local, context 128": partial(softmax_attention, window=(64, 63)),
}


def time_ratio(first: Work, second: Work) -> tuple[float, str]:
    first(), second()
    times = in_turns([partial(seconds, first), partial(seconds, second)], 3)
    return times[0], f"{times[0] / times[1]:.2f}×"


def growth(name: str) -> list[str]:
    long, short = (
        work_of(LINEAR_TIME[name], random(*3 * [(1, length, HEADS, WIDTH)]), train=True)
        for length in (LONG, LONG // 10)
    )
    time, ratio = time_ratio(long, short)
    tensor = 4 * LONG * HEADS * WIDTH
    # q, k, v and the output's gradient are there already. The output and three gradients are due.
    added = peak_bytes(long)
    memory = "" if added is None else f"{(4 * tensor + added) / (8 * tensor):.2f}×"
    return [name, f"{time:.2f}", ratio, memory]


def extreme_work(name: str, extreme: bool) -> Work:
    """Extreme inputs put many intermediate values below float32's smallest normal number."""
    q, k, v = random(*3 * [(1, 2048, 8, WIDTH)])
    if name == "scores spread over ±100":
        return work_of(partial(softmax_attention, scale=4.0 if extreme else None), [q, k, v], True)
    decay = torch.full(k.shape if "channel" in name else k.shape[:3], -20.0 if extreme else -0.01)
    attend = partial(linear_attention, causal=True)
    if "delta" in name:
        attend = partial(delta_attention, beta=torch.full_like(decay, 0.5), normalize_qk=True)
    return work_of(partial(attend, log_decay=decay), [q, k, v], True)


def slow_down(name: str) -> list[str]:
    return [name, time_ratio(extreme_work(name, True), extreme_work(name, False))[1]]


def main() -> None:
    columns = ["Attention", "Seconds", "Of a tenth's time", "Of inputs, output and gradients"]
    print_table(f"Training on {LONG:,} tokens", columns, growth, list(LINEAR_TIME))
    extremes = ["scores spread over ±100", "decay −20 a head", "decay −20 a channel", "delta, −20"]
    print_table("Training", ["Input", "Of an ordinary one's time"], slow_down, extremes)


if __name__ == "__main__":
    main()
