"""From the length masks that users pass to the real positions of a sequence."""

import torch
from torch import Tensor

from .._support.devices import sent
from .._support.torch_internals.tensors import ordinary
from .._support.values import MaskError
from ..masking import LengthMask
from .objects import MaskLike, read, without_bias


def padding_mask(lengths: MaskLike, sequence: Tensor, name: str) -> Tensor | None:
    """The real positions of `padding_and_bias`, for a caller that cannot apply a bias."""
    return padding_and_bias(lengths, sequence, name, refuser=None)[0]


def padding_and_bias(
    lengths: MaskLike, sequence: Tensor, name: str, refuser: object = False
) -> tuple[Tensor | None, Tensor | None]:
    """Bool (N, L), True at the real positions of an (N, L, ...) sequence, and their bias (N, L).

    The first is None if all are known to be real, and the second if there is no bias. One row
    serves the whole batch. A LengthMask narrower than the sequence blocks the rest. With a
    `refuser`, a bias is refused in its name.
    """
    if lengths is None:
        return None, None
    found = read(lengths, name)
    if found.kind == "all" and found.allowed is None:
        return None, None
    found = found if refuser is False else without_bias(found, name, refuser)
    (batch, length), shape = sequence.shape[:2], found.shape
    is_narrow = isinstance(lengths, LengthMask) and len(shape) == 2 and shape[1] < length
    fits = len(shape) == 2 and (shape[0] == batch or shape[0] == 1)
    if not (fits and (is_narrow or shape[1] == length)):
        if not is_narrow and found.has_no_bias() and found.is_full():
            return None, None
        raise MaskError(
            f"{name} is {tuple(shape)}, but there are {batch} sequences of length {length}. "
            f"It must be ({batch}, {length})."
        )

    def fitted(matrix: Tensor) -> Tensor:
        matrix = torch.nn.functional.pad(matrix, (0, length - shape[1])) if is_narrow else matrix
        return sent(matrix, sequence.device).expand(batch, length)

    real = found.matrix()
    return fitted(real), None if found.bias is None else fitted(found.bias.where(real, 0))


def pads_nothing(lengths: MaskLike, sequence: Tensor) -> bool:
    """Whether it is cheap to see that a LengthMask fills an (N, L, ...) sequence."""
    if not (isinstance(lengths, LengthMask) and lengths._is_as_built()):
        return False
    found = lengths._read()
    if found.lengths is None or not ordinary(found.lengths) or found.shape != sequence.shape[:2]:
        return False
    return bool(min(found.lengths.tolist(), default=0) >= sequence.shape[1])
