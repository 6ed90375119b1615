"""How states are passed to recurrent modules, and how a whole prompt is."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._masks.lengths import padding_mask
from .._masks.objects import MaskLike, mask_or_all
from .._replay.steps import PADDING as PADDING
from .._support.values import can_read
from ..masking import _UnspecifiedMask
from .calling import has_our_prefill, has_prefill, lost_in_prefill


def with_padding(keys: Tensor, real: Tensor | None) -> Tensor:
    """An alias of `keys` that remembers which of them are real. A compiler would drop the note."""
    if not torch.compiler.is_compiling():
        keys = keys.view_as(keys)
        setattr(keys, PADDING, real if real is None else real.clone())
    return keys


def state_or_memory(state: Any = None, memory: Any = None) -> Any:
    """The state, which may have come under its old name."""
    if memory is None:
        return state
    # The caller of forward is behind two frames of nn.Module.
    warnings.warn("memory= is deprecated: pass state=.", DeprecationWarning, stacklevel=5)
    return memory if state is None else state


def check_token(name: str, x: Tensor, dimensions: int) -> None:
    if x.dim() != dimensions:
        raise ValueError(
            f"{name} is {tuple(x.shape)}, but a step takes one token, "
            f"{'(N, d_model)' if dimensions == 2 else '(N, H, E)'}. For a sequence, call prefill."
        )


def check_batch(state: Sequence[Tensor], x: Tensor) -> None:
    if state[0].shape[0] != x.shape[0]:
        raise ValueError(
            f"state is for a batch of {state[0].shape[0]}, but the input has {x.shape[0]}. "
            "To change the batch, use utils.reorder_state."
        )


def real_tokens(length_mask: MaskLike, x: Tensor, name: str = "length_mask") -> Tensor | None:
    """Bool (N, L), or None if there is no padding, so that the state need not remember any."""
    if x.dim() < 3:
        raise ValueError(f"prefill takes a sequence, (N, L, d_model), but got {tuple(x.shape)}.")
    real = padding_mask(length_mask, x, name)
    return None if real is None or (can_read(real) and real.all()) else real


def memory_lengths(lengths: MaskLike, memory: Tensor | None) -> MaskLike:
    """A mask object, as users' classes expect. After the first step the memory may be None."""
    if memory is None:
        return lengths
    if lengths is None:  # All True, but an attention can tell that the state's padding stands.
        return _UnspecifiedMask(memory.shape[0], memory.shape[1], device=memory.device)
    return mask_or_all(lengths, "memory_length_mask", memory.shape[0], memory)


def prefill(
    module: Any,
    sequences: Sequence[Tensor],
    context: Sequence[Any],
    state: Any,
    real: Tensor | None = None,
    by_name: Sequence[str] = (),
    **keyword_sequences: Any,
) -> tuple[Tensor, Any]:
    """Take a recurrent child through (N, L, ...) `sequences`; `context` is the same at each step.

    It goes token by token if its call runs anything that its `prefill` would not. A step passes
    its last arguments `by_name`, and a hook must find them in the same places.
    """
    lost = lost_in_prefill(module)
    if lost is not None or not has_prefill(module):
        return _steps(module, lost, sequences, context, state, real, by_name, keyword_sequences)
    padding = {} if real is None else {"length_mask": real}
    output, state = module.prefill(
        *sequences, *context, state=state, **padding, **keyword_sequences
    )
    return output, state


def stepped(
    module: nn.Module,
    sequences: Sequence[Tensor],
    context: Sequence[Any],
    state: Any,
    real: Tensor | None = None,
    **keyword_sequences: Any,
) -> tuple[Tensor, Any] | None:
    """Starts each of our `prefill` methods: its result by steps, or None if it needs none."""
    if (lost := lost_in_prefill(module)) is None:
        return None
    if "prefill" in module.__dict__ or not has_our_prefill(type(module)):
        # Steps from within an override would do the override's work a second time.
        raise ValueError(
            f"{type(module).__name__} has {lost}, which its overridden prefill would leave out. "
            "Call the module for each token instead."
        )
    keywords = {name: x for name, x in keyword_sequences.items() if x is not None}
    return _steps(module, lost, sequences, context, state, real, (), keywords)


def _steps(
    module: Any,
    lost: str | None,
    sequences: Sequence[Tensor],
    context: Sequence[Any],
    state: Any,
    real: Tensor | None,
    by_name: Sequence[str],
    keyword_sequences: dict[str, Any],
) -> tuple[Tensor, Any]:
    if (real is not None and not real.all()) or sequences[0].shape[1] == 0:
        raise ValueError(
            f"{type(module).__name__} has no prefill method to go with {lost or 'its forward'}. "
            "So it goes token by token, and cannot read padded or empty prompts."
        )
    outputs = []
    for position in range(sequences[0].shape[1]):
        keywords = {
            name: x[:, position] if isinstance(x, Tensor) else x
            for name, x in keyword_sequences.items()
        }
        arguments = [*[x[:, position] for x in sequences], *context, state]
        for name in reversed(by_name):
            keywords[name] = arguments.pop()
        output, state = module(*arguments, **keywords)
        outputs.append(output)
    return torch.stack(outputs, dim=1), state
