"""Our delta kernels under the gated DeltaNet layers of transformers.

Those layers call globals of their source file, which all models of a family share. A routed layer
runs its own forward with ours in their place.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...functional import delta_attention
from ...functional.weights import repeat_heads
from ..routes import Rebound, Route, is_patched, names_in
from ._pattern import boundaries, marked_starts, starts_of

_RULES = "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"
_CONVOLUTION = "causal_conv1d_forward"
_PACKING = "seq_idx", "cu_seq_lens_q"


def is_delta_layer(layer: nn.Module) -> bool:
    """Whether the layer's forward calls the gated delta rule, after a short convolution."""
    if isinstance(layer, torch.jit.ScriptModule) or is_patched(layer):
        return False
    code = getattr(inspect.unwrap(type(layer).forward), "__code__", None)
    return code is not None and names_in(code) >= {*_RULES, _CONVOLUTION}


class DeltaLayer(Route):
    label = "delta rule"
    compiles = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        theirs = inspect.unwrap(self.replaced).__globals__[_CONVOLUTION]
        ours = dict.fromkeys(_RULES, _gated_delta_rule) | {_CONVOLUTION: partial(_convolve, theirs)}
        self.forward = Rebound(self.replaced, **ours)

    def run(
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
        starts = marked_starts(x, *(kwargs.pop(name, None) for name in _PACKING))
        if starts is not None:
            kwargs["seq_idx"] = starts.cumsum(1) - 1
        return self.forward(self.module, x, **kwargs)


def _convolve(
    theirs: Callable[..., Tensor],
    conv1d: nn.Conv1d,
    x: Tensor,
    cache: Any,
    *args: Any,
    seq_idx: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """x is (N,C,L). Packed sequences are moved apart, with zeros as far as the kernel reaches."""
    if seq_idx is None:
        return theirs(conv1d, x, cache, *args, **kwargs)
    if cache is not None:
        raise ValueError("A cache cannot hold packed sequences. Pass use_cache=False.")
    gap = (conv1d.kernel_size[0] - 1) * conv1d.dilation[0]
    places = torch.arange(x.shape[2], device=x.device) + gap * seq_idx
    length, places = int(places.max()) + 1, places[:, None].expand_as(x)
    spread = x.new_zeros(*x.shape[:2], length).scatter(2, places, x)
    return theirs(conv1d, spread, None, *args, **kwargs).gather(2, places)


def _gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    seq_idx: Tensor | None = None,
    **_: object,
) -> tuple[Tensor, Tensor | None]:
    # Here it is the values that may have more heads, each with a state of its own.
    q, k = repeat_heads(query, value.shape[2]), repeat_heads(key, value.shape[2])
    tensors, limits = [q, k.to(q.dtype), value.to(q.dtype), beta, g], None
    if seq_idx is not None:
        tensors, limits = [x.flatten(0, 1)[None] for x in tensors], boundaries(starts_of(seq_idx))
    q, k, v, beta, g = tensors
    options: dict[str, Any] = {"normalize_qk": use_qk_l2norm_in_kernel, "state": initial_state}
    if not output_final_state:
        y = delta_attention(q, k, v, beta, log_decay=g, cu_seqlens=limits, **options)
        return y.to(q.dtype).view(value.shape), None
    y, state = delta_attention(q, k, v, beta, log_decay=g, return_state=True, **options)
    return y.to(q.dtype), state
