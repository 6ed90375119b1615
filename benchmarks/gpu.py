"""Times the Triton kernels beside the default path, flash-linear-attention and SDPA.

It fails if their output differs from that of the default path in float32.
"""

import argparse
import importlib
import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import elu, logsigmoid, scaled_dot_product_attention
from torch.utils.benchmark import Compare, Measurement, Timer

from fast_transformers import use_backend
from fast_transformers.functional import delta_attention, linear_attention, softmax_attention

Attention = Callable[..., Tensor]
Shape = tuple[int, int, int, int]  # N, L, H, E

# The ends come first, in case time runs out.
SHAPES = [(n, length, 16, 128) for n, length in [(2, 16384), (1, 1024), (1, 16384), (1, 4096)]]
TOLERANCE = 2e-2  # of the largest output


def gated(q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> Tensor:
    return linear_attention(q, k, v, log_decay=g, causal=True, feature_map=None, normalize=False)


def delta(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    return delta_attention(q, k, v, beta, log_decay=g, normalize_qk=True)


OURS: dict[str, Attention] = {
    "causal-linear": partial(linear_attention, causal=True),
    "retention": gated,
    "gated-linear": gated,
    "delta": delta,
    "channel-delta": delta,
    "softmax": partial(softmax_attention, causal=True),
    "local": partial(softmax_attention, window=(128, 127)),
}


def fla(family: str, *inputs: Tensor, **options: object) -> Tensor:
    function = getattr(importlib.import_module(f"fla.ops.{family}"), f"chunk_{family}")
    return function(*inputs, **options)[0]


FLA: dict[str, Attention] = {
    "causal-linear": lambda q, k, v: fla("linear_attn", elu(q) + 1, elu(k) + 1, v, scale=1.0),
    "retention": partial(fla, "simple_gla", scale=1.0),
    "gated-linear": partial(fla, "gla", scale=1.0),
    "delta": partial(fla, "gated_delta_rule", use_qk_l2norm_in_kernel=True),
    "channel-delta": partial(fla, "kda", use_qk_l2norm_in_kernel=True),
}


def causal_sdpa(*inputs: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in inputs[:3])
    return scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


def sides(work: str, peers: bool) -> Iterator[tuple[str, Attention]]:
    yield "triton", use_backend("triton")(OURS[work])
    if peers and work in FLA:
        yield "fla-core", FLA[work]
    yield "causal SDPA", causal_sdpa
    yield "default", partial(default, work)


def default(work: str, *inputs: Tensor) -> Tensor:
    """What a GPU runs unasked. In a dry run, that must be asked for."""
    return (use_backend("portable")(OURS[work]) if inputs[0].is_cpu else OURS[work])(*inputs)


def random_inputs(work: str, shape: Shape, device: str, dtype: torch.dtype) -> list[Tensor]:
    """q, k and v, then the log-decay and beta if the work has them."""
    normal = partial(torch.randn, device=device)
    inputs = [normal(shape, dtype=dtype) for _ in range(3)]
    if OURS[work] in (gated, delta):
        per_channel = work in ("gated-linear", "channel-delta")
        inputs.append(logsigmoid(normal(shape if per_channel else shape[:3])) / 16)
    if OURS[work] is delta:
        inputs.append(normal(shape[:3], dtype=dtype).sigmoid())
    return [x.requires_grad_() for x in inputs]


@torch.no_grad()
def forward(attention: Attention, inputs: list[Tensor], cotangent: Tensor) -> None:
    attention(*inputs)


def training(attention: Attention, inputs: list[Tensor], cotangent: Tensor) -> None:
    torch.autograd.grad(attention(*inputs), inputs, cotangent, allow_unused=True)


@torch.no_grad()
def agrees(work: str, inputs: list[Tensor]) -> bool:
    expected = default(work, *(x.float() for x in inputs))
    error = (use_backend("triton")(OURS[work])(*inputs) - expected).abs().max()
    return bool(error <= TOLERANCE * expected.abs().max())


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    flag = partial(parser.add_argument, action="store_true")
    parser.add_argument("--works", nargs="+", choices=OURS, default=list(OURS))
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no row after this")
    flag("--no-peers", help="leave out flash-linear-attention")
    flag("--warm-up", help="only fill Triton's cache of compiled kernels")
    flag("--dry-run", help="tiny, on the CPU; needs TRITON_INTERPRET=1")
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> int:
    options, began = parse(arguments), time.monotonic()
    device, dtype = ("cpu", torch.float32) if options.dry_run else ("cuda", torch.bfloat16)
    hardware = "Dry run" if options.dry_run else torch.cuda.get_device_name()
    title = f"{hardware}, torch {torch.__version__}, {dtype}, (N, L, H, E)"
    measurements: list[Measurement] = []
    failed = False
    for shape, work in product([(1, 4, 1, 16)] if options.dry_run else SHAPES, options.works):
        if time.monotonic() - began > options.seconds:
            print(f"{work} {shape}: no time left", flush=True)
            continue
        inputs = random_inputs(work, shape, device, dtype)
        if not options.warm_up and not agrees(work, inputs):
            print(f"{work} {shape}: THE TRITON KERNELS ARE WRONG", flush=True)
            failed = True
        for (side, attention), mode in product(
            sides(work, not options.no_peers), (forward, training)
        ):
            if options.warm_up and side not in ("triton", "fla-core"):
                continue
            row = f"{work} {shape} {mode.__name__}"
            step = partial(mode, attention, inputs, torch.randn_like(inputs[2]))
            try:
                step()  # Compiles and tunes.
            except Exception as error:  # A peer may be missing, or not support this machine.
                print(f"{side} did not run {row}: {error!r:.200}", flush=True)
                failed |= side == "triton"
                continue
            if not options.warm_up:
                names = {"label": title, "sub_label": row, "description": side}
                timer = Timer("step()", globals={"step": step}, **names)
                timing = (
                    timer.timeit(1)
                    if options.dry_run
                    else timer.blocked_autorange(min_run_time=0.1)
                )
                measurements.append(timing)
                print(f"{row}, {side}: {timing.median * 1e3:.3f} ms", flush=True)
    if measurements:
        Compare(measurements).print()
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
