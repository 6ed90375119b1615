"""Whole models from the builders."""

from functools import partial

from works import E, H, Row, encoder, shared, steps

_DENSE = 4 * 4000 * 2 * (4 * 512 * 512 + 2 * 512 * 1024)

ROWS = [
    shared("linear encoder", partial(encoder, "linear"), _DENSE + 4 * 4 * 4000 * H * E * E),
    shared("784 linear steps", partial(steps, "linear", 1)),
    shared("784 full steps, batch 16", partial(steps, "full", 16)),
    Row(
        "prefill of 2,048",
        partial(steps, "linear", 1, 2048, True),
        {"ours, stepping": partial(steps, "linear", 1, 2048)},
    ),
]
