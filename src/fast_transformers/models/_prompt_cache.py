"""What a language model has read, so that it need not read it again."""

from collections import ChainMap
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..recurrent.states import LayerState
from ._fingerprint import are_equal, fingerprint

_MARGIN = 4  # Tokens before a seam, which a tokenizer may join with the text that comes after it.


class Place(NamedTuple):
    """Where a model stands after some tokens."""

    length: int
    #: An entry for each layer. In a mark, None if truncating a later one gives it.
    state: Sequence[LayerState | None]
    output: Any  # (1, width), if known: what the head makes the next logits of.


START = Place(0, (), None)


class Text:
    """One text, with the state at its end, and at the places from which later prompts may go on."""

    def __init__(self, tokens: list[int], last: Place, marks: list[Place]) -> None:
        self.tokens, self.last, self.marks = tokens, last, marks
        self.wanted = {len(tokens)}  # The lengths at which to mark.

    def can_truncate(self) -> bool:
        """Whether the state after any start of what was read is a part of the last one."""
        return bool(self.last.state) and all(x and x.can_truncate for x in self.last.state)

    def reach(self, place: Place) -> None:
        """Where a mark is wanted, it keeps what could not be found again from a later state."""
        self.last = place
        if place.length and place.length in self.wanted:
            mark = place._replace(state=[None if x and x.can_truncate else x for x in place.state])
            self.marks = [*(x for x in self.marks if x.length < place.length), mark]

    def step(self, state: list[list[Tensor]], output: Tensor) -> None:
        both: Any = zip(self.last.state, state, strict=True)
        self.last = Place(self.last.length + 1, [x.after_steps(new) for x, new in both], output)

    def start_of(self, prompt: list[int]) -> "Text":
        """The longest start of this text from which `prompt` can be continued."""
        shared = _shared(self.tokens[: self.last.length], prompt)
        places = [START, *self.marks, self.last]
        if self.can_truncate():
            everywhere = [None] * len(self.last.state)
            places.insert(1, Place(min(shared, len(prompt) - 1), everywhere, None))
        usable = (
            x for x in places if x.length <= shared - (x.output is None and x.length == len(prompt))
        )
        best = max(usable, key=lambda x: x.length)
        if best.length:
            both: Any = zip(best.state, self.last.state, strict=True)
            best = best._replace(state=[own or last.truncate(best.length) for own, last in both])
        marks = [x for x in self.marks if x.length <= best.length]
        return Text(list(prompt), best, marks)


def _shared(a: list[int], b: list[int]) -> int:
    """The length of their common start."""
    pairs = enumerate(zip(a, b, strict=False))
    return next((i for i, (x, y) in pairs if x != y), min(len(a), len(b)))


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
        self._fingerprint: list[Tensor] | None = None
        self._later: list[list[int]] = []

    @property
    def tokens(self) -> list[list[int]]:
        """What has been read of each text."""
        return [text.tokens[: text.last.length] for text in self._texts]

    @property
    def nbytes(self) -> int:
        """The memory that its states take."""
        places = [x for text in self._texts for x in (text.last, *text.marks)]
        held = [entry.memory() for place in places for entry in place.state if entry]
        return sum(ChainMap(*held).values())

    def __repr__(self) -> str:
        return f"PromptCache({sum(map(len, self.tokens)):,} tokens, {self.nbytes:,} bytes)"

    def _expect(self, later: list[list[int]]) -> None:
        """After the next prompt, such prompts will come. So keep the states where they part."""
        self._later = later

    def _open(self, model: Any, setting: Any, prompts: list[list[int]]) -> list[Text]:
        """A text for each prompt, which the caller reads on. `setting` is all but the weights."""
        found = fingerprint(model)
        if setting != self._setting or not are_equal(found, self._fingerprint):
            self._texts, self._setting, self._fingerprint = [], setting, found
        known = self._texts or [Text([], START, [])]
        starts = ([text.start_of(prompt) for text in known] for prompt in prompts)
        self._texts = [max(x, key=lambda text: text.last.length) for x in starts]
        for text in self._texts:
            if self._later and not known[0].can_truncate():
                text.wanted = {_shared(text.tokens, x) - _MARGIN for x in self._later}
            text.reach(text.last)
        return self._texts
