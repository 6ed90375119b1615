"""Looking at a tensor's values, which a compiler cannot and a GPU should not."""

from torch import Tensor
from torch.compiler import is_compiling

from . import devices
from .torch_internals.modes import pass_recorder
from .torch_internals.tracing import assert_in_graph, is_eager


class MaskError(ValueError, RuntimeError):
    """A mask of the wrong size or kind. The original raised either base."""


def can_read(x: Tensor) -> bool:
    """Whether Python may branch on the values inside a call, which must never stall a GPU."""
    return is_eager() and not devices.is_gpu(x) and not pass_recorder()


def require(holds: Tensor | bool, message: str, error: type[Exception] = MaskError) -> None:
    """Raises unless a fact holds. A compiled graph or a GPU checks it by itself."""
    if isinstance(holds, Tensor) and (is_compiling() or devices.is_gpu(holds)):
        assert_in_graph(holds, message)
    elif not holds:
        raise error(message)


def broadcasts(shape: tuple[int, ...], full: tuple[int, ...]) -> bool:
    """Whether `shape` expands to `full`. Unlike torch's test, it leaves symbolic sizes free."""
    axes = range(-len(shape), 0)
    return len(shape) <= len(full) and all(shape[i] == full[i] or shape[i] == 1 for i in axes)
