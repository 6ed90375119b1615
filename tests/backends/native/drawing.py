"""Hypothesis draws the structure of a call, and one seed from which torch draws its values."""

import os
import random

import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

# The calls of all property tests together. scripts/sanitize raises it for a campaign.
CALLS = int(os.environ.get("DRAWN_CALLS", 600))

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# Around every vector, chunk and tile size.
LENGTHS = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 47, 63, 64, 65, 97, 0)
WIDTHS = (1, 2, 3, 4, 7, 8, 12, 15, 16, 17, 25, 31, 32, 33, 48, 64, 65, 80, 128, 0)
LAYOUTS = ("contiguous", "padded", "permuted", "sliced", "expanded", "overlapping")


def percent_of_calls(percent):
    """Settings for a test that makes this share of the calls. The shares add up to 100."""
    return settings(
        max_examples=max(1, CALLS * percent // 100),
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],  # Shrinking takes minutes, and a case prints in a few lines.
        report_multiple_bugs=False,
    )


class Drawer:
    """Short words for the draws inside a composite strategy."""

    def __init__(self, draw):
        self.draw = draw
        seed = draw(st.integers(0, 2**31))
        self.random = random.Random(seed)
        torch.default_generator.manual_seed(seed)

    def one_of(self, *choices):
        return self.draw(st.sampled_from(choices))

    def flag(self):
        return self.draw(st.booleans())

    def rarely(self):
        return self.one_of(False, False, False, True)

    def laid_out(self, values, padding=None):
        """The values at drawn strides, with poison in the gaps and at the (N,S) `padding`.

        Where entries share memory, they take other values from the same tensor.
        """
        layout, rng = self.one_of(*LAYOUTS), self.random
        if not values.numel():
            return values
        if layout == "expanded":
            return values.narrow(rng.randrange(values.dim()), 0, 1).expand(values.shape)
        if layout == "overlapping":
            dense = values.contiguous()
            strides = [
                rng.choice([stride, min(stride, 1), stride // 2]) for stride in dense.stride()
            ]
            return dense.as_strided(values.shape, strides)
        if padding is not None:
            values[padding] = torch.nan
        if layout == "contiguous":
            return values.contiguous()
        axes = list(range(values.dim()))
        if layout == "permuted":
            rng.shuffle(axes)
        values = values.permute(axes)
        steps = [rng.choice([1, 2]) if layout == "sliced" else 1 for _ in axes]
        starts = [rng.choice([0, 1]) if layout != "permuted" else 0 for _ in axes]
        sizes = [a + b * n for a, b, n in zip(starts, steps, values.shape, strict=True)]
        poison = torch.nan if values.is_floating_point() else 1
        view = torch.full(sizes, poison, dtype=values.dtype)[
            tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))
        ]
        return view.copy_(values).permute([axes.index(axis) for axis in range(len(axes))])

    def key_mask(self, batch, keys):
        """None, holes, or runs of padding on both sides."""
        kind = self.one_of(None, None, "holes", "sparse", "runs")
        if kind is None:
            return None
        if kind == "runs":
            ends = torch.randint(keys + 1, (2, batch, 1)).sort(0).values
            return self.laid_out((ends[0] <= torch.arange(keys)) & (torch.arange(keys) < ends[1]))
        return self.laid_out(torch.rand(batch, keys) < (0.8 if kind == "holes" else 0.1))

    def cu_seqlens(self, length):
        """Boundaries that may repeat, of either integer dtype, and not always contiguous."""
        cuts = sorted(self.random.randint(0, length) for _ in range(self.one_of(0, 1, 2, 6)))
        boundaries = torch.tensor([0, *cuts, length], dtype=self.one_of(torch.int64, torch.int32))
        return boundaries.repeat_interleave(2)[::2] if self.flag() else boundaries

    def mask(self, full, dtypes):
        """A mask that broadcasts to `full`, or None."""
        dtype = self.one_of(None, *dtypes)
        if dtype is None:
            return None
        shape = [size if self.one_of(True, True, False) else 1 for size in full]
        shape = shape[2:] if self.rarely() else shape
        allowed = torch.rand(shape) < self.one_of(0.8, 1.0, 0.03)
        if dtype != torch.bool:
            allowed = torch.randn(shape).masked_fill(~allowed, -torch.inf).to(dtype)
        return self.laid_out(allowed)
