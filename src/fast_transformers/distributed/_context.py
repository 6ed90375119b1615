"""The context in which a rule runs on this rank's shard of a sequence."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._masks.resolving import Masks
from ..attention import Context
from ..feature_maps.base import FeatureMap
from ..functional.convolution import short_convolution
from ._exchange import with_halo
from ._scan import delta_attention, linear_attention
from ._shards import Shards
from ._softmax import softmax_attention


class Sharded(Context):
    def __init__(self, masks: Masks, inputs: Tensor | None, shards: Shards) -> None:
        super().__init__(masks, inputs)
        self._shards = shards

    def _tokens(self) -> dict[str, Any]:
        return {"key_mask": self._masks.key_mask, "group": self._shards.group}

    def _softmax(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        if "blocks" in options:
            raise ValueError("block-sparse attention cannot be split across ranks.")
        options.pop("reweigh", None)  # No rank holds the weights.
        options.pop("int8", None)  # Ranks exchange and multiply floats.
        return softmax_attention(q, k, v, causal=self._masks.causal, **self._tokens(), **options)

    def _with_global_tokens(self, *args: Any, **options: Any) -> Tensor:
        raise ValueError("local attention with global_tokens cannot be split across ranks.")

    def _linear(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        return linear_attention(q, k, v, causal=self._masks.causal, **self._tokens(), **options)

    def _delta(self, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, **options: Any) -> Tensor:
        return delta_attention(q, k, v, beta, **self._tokens(), **options)

    def _drawn(self, feature_map: FeatureMap, q: Tensor) -> FeatureMap:
        """States add up only if all ranks use the same random features, whatever their seeds."""
        for buffer in super()._drawn(feature_map, q).buffers():
            dist.broadcast(buffer, group=self._shards.group, group_src=0)
        return feature_map

    def _convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Any:
        """Each rank hears the last few real tokens of every earlier one, which may hold fewer."""
        reach, real = weight.shape[1] - 1, self._masks.key_mask
        real = x.new_ones(x.shape[:2], dtype=torch.bool) if real is None else real
        tail = short_convolution(x, weight, key_mask=real, return_state=True)[1]
        filled = torch.arange(reach, device=x.device) >= reach - real.sum(1, keepdim=True)
        ranks = len(self._shards.keys)
        tails = self._shards._replace(keys=[reach] * ranks)
        heard, are_real = (with_halo(t, reach * ranks, 0, tails) for t in (tail, filled.byte()))
        earlier = slice(reach * tails.rank)
        past = short_convolution(
            heard[:, earlier], weight, key_mask=are_real[:, earlier].bool(), return_state=True
        )[1]
        return short_convolution(x, weight, bias, key_mask=real, state=past, **options)
