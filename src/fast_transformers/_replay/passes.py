"""A module's pass over whole sequences, from one recording for all lengths and batch sizes."""

from collections.abc import Callable, Hashable, Sequence
from operator import is_
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._support.snapshot import Memo
from .._support.torch_internals.tensors import is_strided, ordinary, recorded
from .._support.torch_internals.tracing import is_profiling
from ..backends import native
from ._pass_recorder import PassRecorder
from ._pass_recording import PassRecording
from ._replayer import Slot, may_replay
from ._sizes import BATCH, LARGEST, Size
from .steps import Guard

_Result = TypeVar("_Result")  # A new tensor, or a tuple of those.
_ATTRIBUTE = "_passes"
_MOST_KEYS = 64
#: For each loose tensor, the symbols of its sizes and then its strides. No axis has these letters.
_LOOSE_LETTERS = [[chr(0x100 + 8 * i + word) for word in range(8)] for i in range(32)]
#: Where torch's matrix product is faster than ours, it repays its Python from so many tokens on.
MOST_TOKENS_BESIDE_TORCH = 128


class _Passes(Memo):
    """The recordings of one module. They hold no reference to it, so that `del` still frees it."""

    def __init__(self, module: nn.Module) -> None:
        self.owner, self._kind = id(module), type(module)
        twin = object.__new__(self._kind)
        twin.__dict__.update(vars(module))
        twin.__dict__.pop(_ATTRIBUTE, None)
        self._names, self._values = list(vars(twin)), list(vars(twin).values())
        self.guard = Guard(twin, getattr(module, "is_sealed", False))
        self.is_plain = self.guard.is_plain and not any(
            getattr(x, "_counts_calls", False) for x in self.guard.modules
        )
        self.recordings: dict[Hashable, PassRecording | None] = {}
        self.slot = Slot(0)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of the module has other weights.

    def holds(self, module: nn.Module) -> bool:
        now = vars(module).copy()
        now.pop(_ATTRIBUTE, None)
        return (
            (id(module), type(module), list(now)) == (self.owner, self._kind, self._names)
            and all(map(is_, now.values(), self._values))
            and self.guard.holds()
        )


def may_replay_pass(module: nn.Module, x: Any) -> bool:
    """Whether `replayed_pass` is worth the making of its arguments."""
    if not may_replay() or is_profiling() or not is_strided(x):
        return False
    return not (torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters()))


def replayed_pass(
    module: nn.Module,
    code: Callable[..., _Result],
    inputs: Sequence[Tensor | None],
    axes: Sequence[str],
    *options: Any,
    loose: Sequence[Tensor | None] = (),
) -> _Result | None:
    """code(module, *inputs, *loose, *options), or None if the caller has to run it.

    `axes` names each axis of each input: N is the batch, L and S are lengths, and any other letter
    may be used too. One recording serves all their sizes, but for a length of 1. A "." has one size
    in each recording. `code` may run nothing but `module`, and read no other tensors.

    A `loose` tensor may have any sizes but 0, and any strides. `code` only hands it to kernels,
    whole and without a look at those. Ask `may_replay_pass` first.
    """
    found = _symbols(inputs, axes)
    if found is None or (passes := _passes_of(module)) is None:
        return None
    symbols, kinds = found
    loose_kinds = tuple([x if x is None else (x.dtype, x.dim()) for x in loose])
    key = code, kinds, loose_kinds, options, torch.is_grad_enabled(), torch.get_num_threads()
    recording = passes.recordings.get(key)  # None also stands for an attempt that failed.
    if not (recording.program.is_current() if recording else key in passes.recordings):
        if len(passes.recordings) >= _MOST_KEYS:
            passes.recordings = {}
        recording = passes.recordings[key] = _record(
            module, code, kinds, loose_kinds, options, passes
        )
    if recording is None or (torch.is_grad_enabled() and recorded(*inputs, *passes.guard.weights)):
        return None
    tokens = max(symbols.get("L", 1), symbols.get("S", 1)) * symbols.get(BATCH, 1)
    if tokens > MOST_TOKENS_BESIDE_TORCH and any(map(native.torch_wins, recording.products)):
        return None
    given = [x.contiguous() for x in inputs if x is not None]
    for x, letters in zip(loose, _LOOSE_LETTERS, strict=False):
        if x is not None:
            symbols.update(zip(letters, x.shape + x.stride(), strict=False))
            given.append(x)
    try:
        return recording.replay(given, symbols)  # type: ignore[no-any-return]
    except ValueError:  # A check before the kernels failed. The code itself has the words for it.
        return None


def _symbols(
    inputs: Sequence[Tensor | None], axes: Sequence[str]
) -> tuple[dict[str, int], tuple[Any, ...]] | None:
    """What each symbol stands for, and each input's dtype and axes. None if the inputs disagree."""
    symbols: dict[str, int] = {}
    kinds: list[Any] = []
    for x, letters in zip(inputs, axes, strict=True):
        if x is None:
            kinds.append(None)
            continue
        if not is_strided(x) or len(shape := x.shape) != len(letters):
            return None
        kind: list[Any] = [x.dtype]
        for letter, size in zip(letters, shape, strict=True):
            if letter != "." and symbols.setdefault(letter, size) != size:
                return None
            kind.append(size if letter == "." or (size == 1 and letter != BATCH) else letter)
        if not x.data_ptr():  # It is empty, or its memory was freed.
            return None
        kinds.append(tuple(kind))
    fits = ordinary(*inputs) and max(symbols.values()) <= LARGEST
    return (symbols, tuple(kinds)) if fits else None


def _passes_of(module: nn.Module) -> _Passes | None:
    """None unless it is plain. A module that changes all the time is looked at ever more rarely."""
    passes: _Passes | None = module.__dict__.get(_ATTRIBUTE)
    if passes is not None and passes.holds(module):
        passes.slot.attempts = 0
    else:
        slot = Slot(0) if passes is None or passes.owner != id(module) else passes.slot
        if slot.pause > 0:
            slot.pause -= 1
            return None
        slot.count_attempt()
        passes = module.__dict__[_ATTRIBUTE] = _Passes(module)
        passes.slot = slot
    return passes if passes.is_plain else None


def _record(
    module: nn.Module,
    code: Callable[..., Any],
    kinds: tuple[Any, ...],
    loose_kinds: tuple[Any, ...],
    options: tuple[Hashable, ...],
    passes: _Passes,
) -> PassRecording | None:
    recorder = PassRecorder(passes.guard.weights)
    stand_ins = [
        kind and recorder.given([Size(x) if type(x) is str else x for x in kind[1:]], kind[0])
        for kind in kinds
    ]
    for index, kind in enumerate(loose_kinds):
        words = list(map(Size, _LOOSE_LETTERS[index][: 2 * kind[1]])) if kind else []
        stand_ins.append(kind and recorder.given(words[: kind[1]], kind[0], words[kind[1] :]))
    try:
        with recorder:
            result = code(module, *stand_ins, *options)
        return recorder.finish(result) if ordinary(*passes.guard.weights) else None
    except Exception:  # If the fault is the input's, the caller's own run raises it again.
        return None
