"""The layers of transformers that run along a row by themselves: convolutions and scans."""

from typing import Any

import torch
from torch import Tensor, nn

from ..._routes.route import is_patched
from ..._routes.watch import Unwatched
from ..._support.names import names_in
from ._masks import marked_starts
from ._table import BETWEEN, SCANS, rebound


def is_mixer(layer: nn.Module) -> bool:
    """Whether the layer's forward calls the gated delta rule, after a short convolution."""
    if isinstance(layer, torch.jit.ScriptModule) or is_patched(layer):
        return False
    return names_in(type(layer).forward) >= {*BETWEEN, *SCANS} - {"causal_conv1d_fn"}


class Mixer(Unwatched):
    label = "convolution and scan"
    compiles = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.forward = rebound(self, self.replaced)

    def compute(
        self,
        hidden_states: Tensor,
        cache: Any = None,
        attention_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        x = hidden_states
        kwargs |= {"attention_mask": attention_mask} | ({} if cache is None else {"cache": cache})
        if self.declines(None if x.is_cpu else f"the device is {x.device.type}"):
            return self.stock(x, **kwargs)
        if attention_mask is not None and attention_mask.dim() == 2:
            # The layer itself multiplies by the mask, which lets a NaN through.
            x = x.where(attention_mask[..., None].bool(), 0)
        starts = marked_starts(x, kwargs.pop("seq_idx", None), kwargs.pop("cu_seq_lens_q", None))
        if starts is not None:
            if cache is not None:
                raise ValueError("A cache cannot hold packed sequences. Pass use_cache=False.")
            kwargs["starts"] = starts
        return self.forward(self.module, x, **kwargs)

    run_watched = Unwatched.run
