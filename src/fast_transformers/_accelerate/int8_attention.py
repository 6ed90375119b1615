"""Which attention layers `quantize(attention=True)` has multiply in int8."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from .._families import part_for
from .._support.int8_mark import is_marked, leave_to_counterpart, set_mark
from ..attention.full_attention import ExactSoftmax
from ..functional.int8 import cache_dtype, fixed_tokens


def mark_attention(model: nn.Module, excluded: Iterable[nn.Module] = ()) -> None:
    """Any module may call an attention function, so all are marked."""
    kept = set(excluded)
    for module in model.modules():
        set_mark(module, module not in kept)
    for module in model.modules():
        if (part := part_for(module)) and part.causal:  # Only its counterpart spares coarse layers.
            for inner in module.modules():
                leave_to_counterpart(inner)
        if hasattr(type(module), "_decoding") and not any(x.is_meta for x in module.parameters()):
            language_model: Any = module
            _spare_coarse(module, language_model.encoder.modules(), language_model.vocab_size)


def mark_body(body: Any, model: Any, layers: Iterable[nn.Module], is_causal: bool) -> None:
    """Marks a counterpart as its model is, whose `layers` these are."""
    for ours, theirs in zip(body.stack.layers, layers, strict=True):
        attentions = (x for x in theirs.modules() if "Attention" in type(x).__name__)
        is_on = all(map(is_marked, (theirs, *attentions)))
        for module in ours.modules():
            if isinstance(module, ExactSoftmax):
                set_mark(module, is_on)
    if is_causal:
        own = [x.self_attention if body.cross else x.attention for x in body.stack.layers]
        table = model.get_input_embeddings().weight
        width = own[0].out_projection.out_features
        memory = {"memory": torch.zeros(6, 1, width, dtype=table.dtype)} if body.cross else {}
        _spare_coarse(body, (x.inner_attention for x in own), len(table), **memory)


def _spare_coarse(
    model: nn.Module, modules: Iterable[nn.Module], vocabulary: int, **options: Any
) -> None:
    """A decoder's layer stays in floats if fixed tokens show that its cache would need 16 bits."""

    def judge(attention: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if any(cache_dtype(x[:, -1]) is not torch.int8 for x in inputs[1:3]):
            set_mark(attention, False)

    with ExitStack() as stack, torch.no_grad():
        for module in modules:
            if isinstance(module, ExactSoftmax):
                stack.enter_context(module.register_forward_pre_hook(judge))
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            module.training = False
        model(fixed_tokens(vocabulary, next(model.parameters()).device), **options)
