"""Keeping sequences apart in hybrid models, whose other layers run along a row by themselves.

Delta, Mamba and convolution layers learn of padding from a 2-D mask, and of packing from `seq_idx`.
Any other sign reaches only the attention layers, and the rest would mix the sequences unnoticed.
Where those all run on our kernels, each sign is translated for both. Otherwise it is refused.
"""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from ..._masks.pattern import sequence_starts
from ..._support.names import by_name, names_in
from ..._support.torch_internals.tracing import constant_when_compiling
from ..._support.values import require
from ..routes.route import Route
from .masks import allowed_by, if_packed, marked_starts, starts_of
from .mixers import is_mixer
from .scans import packing

_LAYER_TYPES = {"linear_attention", "conv", "mamba", "hybrid", "hybrid_sliding"}
_SEPARABLE = _LAYER_TYPES | {"full_attention", "sliding_attention", "moe", "mlp"}
_PACKED = (
    "The recurrent layers of this model cannot keep packed sequences or padding apart by {}. "
    "Give each sequence a row of its own, and mark padding in a 2-D attention_mask."
)
_PADDED = (
    "The recurrent layers of this model ignore attention_mask, so padding would reach the tokens "
    "after it. Pad on the right, or run one sequence at a time."
)


def packing_route(model: nn.Module) -> type[Route]:
    """The innermost hybrid builds the masks, so it is the one that can refuse."""
    return StrictPacking if sum(map(is_hybrid, model.modules())) == 1 else Packing


def is_hybrid(module: nn.Module) -> bool:
    if not isinstance(module, PreTrainedModel):
        return False
    return not _LAYER_TYPES.isdisjoint(getattr(module.config, "layer_types", None) or ())


class Packing(Route):
    """Tells both the attention and the other layers of packed sequences, whatever marked them."""

    compiles = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.names = list(inspect.signature(self.replaced).parameters)[1:]

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        given = by_name(self.names, args) | kwargs
        if changes := _translation(self.module, given):
            before, number = packing.of_model, changes["seq_idx"]
            packing.of_model = number.diff(prepend=number[:, :1] - 1) != 0
            try:
                return self.stock(**given | changes)
            finally:
                packing.of_model = before
        output = self.stock(*args, **kwargs)
        self.check(given, output)
        return output

    def check(self, given: dict[str, Any], output: Any) -> None:
        """Sees a call that went through unchanged."""


class StrictPacking(Packing):
    """Also refuses what could not be translated."""

    def check(self, given: dict[str, Any], output: Any) -> None:
        _refuse_packing(self.module, given, output)


def _translation(stack: Any, given: dict[str, Any]) -> dict[str, Any] | None:
    """The arguments that keep packed sequences apart, if there are any and that can be done."""
    tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    if tokens is None or not tokens.is_cpu or tokens.dim() < 2:
        return None
    cached = given.get("use_cache") or any(isinstance(x, Cache) for x in given.values())
    mask, positions = given.get("attention_mask"), _text_positions(given)
    restarts = None if positions is None else starts_of(positions, 1).expand(tokens.shape[:2])
    starts = marked_starts(tokens, given.get("seq_idx"), given.get("cu_seq_lens_q"))
    if starts is None:
        starts = None if cached else if_packed(_implied_starts(stack, given, tokens, restarts))
        if starts is None or not is_separable(stack):
            return None
        return {"seq_idx": starts.cumsum(1) - 1, "use_cache": False}

    if not _mixers(stack):
        return None
    if not is_separable(stack):
        raise ValueError(_PACKED.format("seq_idx or cu_seq_lens_q"))
    if cached:
        raise ValueError("A cache cannot hold packed sequences. Pass use_cache=False.")
    changes: dict[str, Any] = {"use_cache": False}
    # Attention learns of them from a 4-D mask, or from positions where there is no mask at all.
    if not (isinstance(mask, Tensor) and mask.dim() == 4):
        is_filled = mask is None or (isinstance(mask, Tensor) and mask.all())
        require(
            is_filled,
            "attention_mask has padding, but packed sequences must fill a row.",
            ValueError,
        )
        changes["attention_mask"] = None
        if "position_ids" not in inspect.signature(type(stack).forward).parameters:
            pass  # It has no attention.
        elif given.get("position_ids") is None:
            index = torch.arange(starts.shape[1], device=starts.device)
            changes["position_ids"] = index - index.where(starts, 0).cummax(1).values
        else:
            anew = restarts is not None and ~(starts & ~restarts).any()
            require(
                anew, "position_ids must start anew with each of the packed sequences.", ValueError
            )
            starts = starts if restarts is None else restarts
    return changes | {"seq_idx": starts.cumsum(1) - 1}


def _implied_starts(
    stack: Any, given: dict[str, Any], tokens: Tensor, restarts: Tensor | None
) -> Tensor | None:
    """Bool (N,L): where the attention layers take a sequence to start."""
    mask, (batch, length) = given.get("attention_mask"), tokens.shape[:2]
    if isinstance(mask, dict) and mask.get("full_attention") is not None:  # From an outer model.
        mask = mask["full_attention"]
    if isinstance(mask, Tensor) and mask.dim() == 4 and mask.shape[1:] == (1, length, length):
        return sequence_starts(allowed_by(mask)[:, 0].expand(batch, -1, -1))
    checkpoints = getattr(stack, "gradient_checkpointing", False) and stack.training
    makes_cache = given.get("use_cache") is None and getattr(stack.config, "use_cache", False)
    if mask is None and (not makes_cache or (checkpoints and torch.is_grad_enabled())):
        return restarts
    return None


def _mixers(stack: nn.Module) -> int:
    return len([x for x in stack.modules() if is_mixer(x)])


def is_separable(stack: Any) -> bool:
    """Whether only our kernels, and attention that obeys its mask, look along a row."""
    convolutions = len([x for x in stack.modules() if isinstance(x, nn.Conv1d)])
    if any(map(_convolves_by_itself, stack.modules())):
        return False
    return set(stack.config.layer_types) <= _SEPARABLE and 0 < _mixers(stack) == convolutions


def _convolves_by_itself(module: nn.Module) -> bool:
    is_known = isinstance(module, (nn.Conv1d, torch.jit.ScriptModule)) or is_mixer(module)
    return not is_known and _calls_conv1d(type(module))


@constant_when_compiling  # The compiler of torch 2.9 takes a class for a constant, but no module.
def _calls_conv1d(kind: type[nn.Module]) -> bool:
    return any("conv1d" in name for name in names_in(kind.forward))


def _text_positions(given: dict[str, Any]) -> Tensor | None:
    positions: Tensor | None = given.get("position_ids")
    # Multimodal positions have three axes, which a fourth with those of the text may precede.
    if positions is not None and positions.dim() == 3 and len(positions) == 4:
        return positions[0]
    return positions if positions is not None and positions.dim() == 2 else None


def _refuse_packing(stack: nn.Module, given: dict[str, Any], output: Any) -> None:
    """After the call, because only the output tells whether the model made itself a cache."""
    mask, positions = given.get("attention_mask"), _text_positions(given)
    if isinstance(mask, Tensor) and mask.dim() == 2 and _masks_only_attention(stack):
        _refuse(mask[:, 1:].bool() & ~mask[:, :-1].bool(), _PADDED)
    if given.get("seq_idx") is not None:  # transformers honours this, or refuses it.
        return
    results = output.values() if isinstance(output, dict) else output
    cached = any(isinstance(value, Cache) for value in (*given.values(), *results))
    if (limits := given.get("cu_seq_lens_q")) is not None:
        length = next(iter(results)).shape[1]
        _refuse(limits % length != 0, _PACKED.format("cu_seq_lens_q"))
    if isinstance(mask, Tensor) and mask.dim() == 4:
        allowed = allowed_by(mask)
        # The first token of a sequence sees one key, and that should be the first of its row.
        _refuse((allowed.sum(3) == 1) & ~allowed[..., 0], _PACKED.format("a 4-D attention_mask"))
    elif mask is None and positions is not None and not cached:
        _refuse(positions.diff() != 1, _PACKED.format("position_ids"))


def _masks_only_attention(stack: nn.Module) -> bool:
    """Whether the model's source builds a mask for its attention layers and none for the rest."""
    sources = [sys.modules.get(kind.__module__) for kind in type(stack).__mro__]
    causal, sliding, recurrent = (
        any(hasattr(source, f"create_{kind}_mask") for source in sources)
        for kind in ("causal", "sliding_window_causal", "recurrent_attention")
    )
    return (causal or sliding) and not recurrent


def _refuse(boundaries: Tensor, message: str) -> None:
    require(~boundaries.any(), message, ValueError)
