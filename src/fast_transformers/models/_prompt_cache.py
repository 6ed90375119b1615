"""What a language model has read, so that it need not read it again."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..attention import BlockSparseAttention, FullAttention, GatedFullAttention

# Their state is the keys and values of all tokens, so that of any start is a part of it.
_KEEP_EVERYTHING = FullAttention, GatedFullAttention, BlockSparseAttention
_BLOCK = 4096  # Bytes of a weight that are summed together.


class Place(NamedTuple):
    """Where a model stands after some tokens."""

    length: int
    state: Any  # An entry for each layer.
    output: Any  # (1, width), if known: what the head makes the next logits of.


class Text:
    """One text, with the state at its end and at the ends of the prompts within it."""

    def __init__(
        self, tokens: list[int], last: Place, marks: list[Place], cuts: list[bool]
    ) -> None:
        self.tokens, self.last, self.marks = tokens, last, marks
        self._cuts = cuts  # For each layer, whether its state can be cut back.

    def mark(self) -> None:
        """Keeps what could not be found again from a later state."""
        pairs = zip(self.last.state, self._cuts, strict=True)
        place = self.last._replace(state=[None if cuts else entry for entry, cuts in pairs])
        self.marks = [*(x for x in self.marks if x.length < place.length), place]

    def start_of(self, prompt: list[int]) -> "Text":
        """The longest start of this text from which `prompt` can be continued."""
        pairs = enumerate(zip(self.tokens[: self.last.length], prompt, strict=False))
        shared = next((i for i, (a, b) in pairs if a != b), min(self.last.length, len(prompt)))
        places = [Place(0, None, None), *self.marks, self.last]
        if all(self._cuts):
            places.insert(1, Place(min(shared, len(prompt) - 1), [None] * len(self._cuts), None))
        usable = (
            x for x in places if x.length <= shared - (x.output is None and x.length == len(prompt))
        )
        best = max(usable, key=lambda x: x.length)
        if best.length:
            both = zip(best.state, self.last.state, strict=True)
            best = best._replace(state=[own or _cut(last, best.length) for own, last in both])
        marks = [x for x in self.marks if x.length <= best.length]
        return Text(list(prompt), best, marks, self._cuts)


def _cut(state: list[Tensor], length: int) -> list[Tensor]:
    """Keys and values are (1, H, T, E). A rotary layer also counts its tokens."""
    return [x[:, :, :length] if x.dim() == 4 else torch.full_like(x, length) for x in state]


class PromptCache:
    """Pass one to `generate` or `stream` each time, and a prompt's known start is not read again.

    It holds the texts of the latest call. The tokens are those of a call without it: after any
    change to the model it starts afresh.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """Forget everything, and free the memory."""
        self._texts: list[Text] = []
        self._setting: Any = None
        self._digest: list[Tensor] = []

    @property
    def tokens(self) -> list[list[int]]:
        """What has been read of each text."""
        return [text.tokens[: text.last.length] for text in self._texts]

    @property
    def nbytes(self) -> int:
        """The memory that its states take."""
        places = [x for text in self._texts for x in (text.last, *text.marks) if x.length]
        held = [x for place in places for entry in place.state for x in entry or ()]
        return sum({x.data_ptr(): x.nbytes() for x in map(Tensor.untyped_storage, held)}.values())

    def __repr__(self) -> str:
        return f"PromptCache({sum(map(len, self.tokens)):,} tokens, {self.nbytes:,} bytes)"

    def _open(self, model: Any, setting: Any, prompts: list[list[int]]) -> list[Text]:
        """A text for each prompt, which the caller reads on. `setting` is all but the weights."""
        digest = [part for x in (*model.parameters(), *model.buffers()) for part in _digest(x)]
        if setting != self._setting or not all(map(torch.equal, digest, self._digest)):
            self._texts, self._setting, self._digest = [], setting, digest
        inner = [layer.attention.inner_attention for layer in model.encoder.layers]
        cuts = [type(getattr(x, "inner_attention", None) or x) in _KEEP_EVERYTHING for x in inner]
        known = self._texts or [Text([], Place(0, None, None), [], cuts)]
        starts = ([text.start_of(prompt) for text in known] for prompt in prompts)
        self._texts = [max(found, key=lambda text: text.last.length) for found in starts]
        return self._texts


def _digest(weight: Tensor) -> list[Tensor]:
    """Sums of its bits both ways, since a write through `.data` leaves no other trace."""
    data = weight.detach().contiguous().view(-1).view(torch.uint8)
    whole = len(data) // _BLOCK * _BLOCK
    if whole < 16 * _BLOCK or data.storage_offset() % 8:
        return [data.clone()]
    table = data[:whole].view(torch.int64).view(-1, _BLOCK // 8)
    return [table.sum(0), table.sum(1), data[whole:].clone()]
