"""The layers of transformers that run along a row by themselves: convolutions and scans."""

import inspect
from typing import Any

import torch
from torch import nn

from ..._support.names import by_name, names_in
from ..._support.torch_internals.tracing import constant_when_compiling
from ..routes.first_pass import FirstPass
from ..routes.route import is_patched
from ..routes.watch import Unwatched
from .masks import marked_starts
from .scans import packing
from .table import BETWEEN, SCANS, rebound


def is_mixer(layer: nn.Module) -> bool:
    """Whether the layer's forward calls a convolution or a scan that we have."""
    if isinstance(layer, torch.jit.ScriptModule) or is_patched(layer):
        return False
    return _calls_ours(type(layer))


@constant_when_compiling
def _calls_ours(kind: type[nn.Module]) -> bool:
    return not names_in(kind.forward).isdisjoint({*BETWEEN, *SCANS})


class Mixer(Unwatched):
    label = "convolution and scan"
    compiles = True
    run_watched = Unwatched.run

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.forward = rebound(self, self.replaced)
        self.told: FirstPass[torch.Tensor | None] = FirstPass()
        self.names = list(inspect.signature(self.replaced).parameters)[1:]

    def compute(self, /, *args: Any, **kwargs: Any) -> Any:
        given = by_name(self.names, args) | kwargs
        x, mask = given.pop("hidden_states"), given.get("attention_mask")
        if self.declines(None if x.is_cpu else f"the device is {x.device.type}"):
            return self.stock(*args, **kwargs)
        if mask is not None and mask.shape == x.shape[:2]:
            # The layer itself multiplies by the mask, which lets a NaN through.
            x = x.where(mask[..., None].bool(), 0)
        starts = marked_starts(x, given.pop("seq_idx", None), given.pop("cu_seq_lens_q", None))
        if starts is None:
            starts = packing.of_model
            starts = starts if torch.compiler.is_compiling() else self.told.same(starts)
        if starts is not None and given.get("cache") is not None:
            raise ValueError("A cache cannot hold packed sequences. Pass use_cache=False.")
        packing.starts = starts
        try:
            return self.forward(self.module, x, **given)
        finally:
            packing.starts = None
