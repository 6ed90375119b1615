"""From logits to the next token."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._support.options import plain, real, whole_number
from ..backends import native
from ..functional.dense import suits_kernel

_FLOAT32 = torch.finfo(torch.float32)


class Sampler:
    """Applies the temperature, top-k, top-p and min-p, in transformers' order, and draws."""

    def __init__(
        self,
        temperature: float,
        top_k: int | None,
        top_p: float | None,
        generator: torch.Generator | None,
        repetition_penalty: float | None = None,
        min_p: float | None = None,
    ) -> None:
        self.temperature = float(real("temperature", plain(temperature)))
        self.top_k = None if top_k is None else whole_number("top_k", top_k)
        self.top_p = _number("top_p", top_p, 1.0)
        self.min_p = _number("min_p", min_p, 0.0)
        self.penalty = _number("repetition_penalty", repetition_penalty, 1.0)
        self.generator = generator
        if self.temperature < 0:
            raise ValueError(f"temperature is {temperature}, but must be at least 0.")
        for name, share in ("top_p", self.top_p), ("min_p", self.min_p):
            if not 0 <= share <= 1:
                raise ValueError(f"{name} is {share}, but must be between 0 and 1.")
        if self.penalty <= 0:
            raise ValueError(f"repetition_penalty is {self.penalty}, but must be above 0.")
        if generator is not None and not isinstance(generator, torch.Generator):
            raise TypeError(
                f"generator is {generator!r}, but must be torch.Generator().manual_seed(seed)."
            )

    @property
    def options(self) -> tuple[float, int | None, float] | None:
        """What the kernel is told. None if it cannot do all, so that a replay ends before it."""
        if self.penalty != 1 or (self.min_p and self.temperature):
            return None
        return self.temperature, self.top_k, self.top_p

    def shares(self, count: int, device: torch.device) -> Tensor | None:
        """One random number for each text, where `multinomial` takes one for each weight."""
        if self.temperature == 0:
            return None
        source = device if self.generator is None else self.generator.device
        drawn = torch.rand(count, generator=self.generator, dtype=torch.float32, device=source)
        return (1 - drawn).to(device)  # Within (0, 1], so that it lands on no weight of zero.

    def __call__(self, logits: Tensor, shares: Tensor | None = None) -> Tensor:
        """Logits (N, vocab_size) give int64 (N,), with −1 where they are not finite."""
        temperature = _within_float32(self.temperature)
        top_k = self.top_k if self.top_k is not None and self.top_k < logits.shape[1] else 0
        if (shares is None or not self.min_p) and suits_kernel(logits):
            options = {"temperature": temperature, "top_k": top_k, "top_p": self.top_p}
            return native.sample(logits, shares, **options)
        logits = _widened(logits)
        largest = logits.amax(1, keepdim=True)
        if shares is None or not largest.isfinite().all():
            return logits.argmax(1).where(largest.isfinite()[:, 0], -1)
        logits, tokens = logits.topk(top_k) if top_k else (logits, None)
        weights = ((logits - largest) / temperature).softmax(1)
        floor = self.min_p * weights.amax(1, keepdim=True)
        if self.top_p < 1:
            weights, places = _nucleus(weights, self.top_p, floor)
            tokens = places if tokens is None else tokens.gather(1, places)
        if self.min_p:
            weights = weights * (weights >= floor)
        totals = weights.cumsum(1)
        drawn = torch.searchsorted(totals, shares[:, None].to(totals) * totals[:, -1:])
        return (drawn if tokens is None else tokens.gather(1, drawn))[:, 0]


class Chooser:
    """A sampler at work on some texts. First it penalises the tokens that each of them holds."""

    def __init__(self, sampler: Sampler, texts: list[Tensor]) -> None:
        self._sampler, self._penalty = sampler, _within_float32(sampler.penalty)
        self._new: Sequence[Tensor] = texts  # For each text, the tokens that are not yet noted.
        self._factors: Tensor | None = None  # (N, vocab_size): the penalty, or 1.

    def keep(self, rows: Tensor) -> None:
        """Goes on with only these texts."""
        if self._factors is not None:
            self._factors, self._new = self._factors[rows], [self._new[i] for i in rows.tolist()]

    def __call__(self, logits: Tensor, shares: Tensor | None) -> Tensor:
        if self._penalty == 1:
            return self._sampler(logits, shares)
        logits = _widened(logits)
        if self._factors is None:
            # One more column takes the tokens that the embedding has, but not the head.
            self._factors = logits.new_ones(len(logits), logits.shape[1] + 1)
        for row, tokens in zip(self._factors, self._new, strict=True):
            row.index_fill_(0, tokens.clamp(max=logits.shape[1]), self._penalty)
        factors = self._factors[:, :-1]
        # A negative logit is multiplied, and a positive one divided.
        pick = torch.minimum if self._penalty > 1 else torch.maximum
        chosen = self._sampler(pick(logits * factors, logits / factors), shares)
        self._new = chosen.split(1)
        return chosen


def listed(chosen: Tensor) -> list[int]:
    if min(tokens := chosen.tolist()) < 0:
        raise FloatingPointError(
            "The model's logits are not finite. Check its weights, or use a wider dtype."
        )
    return tokens


def _number(name: str, value: float | None, default: float) -> float:
    return default if value is None else float(real(name, value))


def _within_float32(positive: float) -> float:
    return min(max(positive, _FLOAT32.tiny), _FLOAT32.max)


def _widened(logits: Tensor) -> Tensor:
    return logits if logits.dtype is torch.float64 else logits.float()


def _nucleus(probabilities: Tensor, top_p: float, floor: Tensor) -> tuple[Tensor, Tensor]:
    """The largest probabilities, with zeros after those that reach `top_p`, and their places.

    Those below `floor` (N, 1) may be left out.
    """
    # Those below this add up to less than 1 − top_p, so they need not be sorted.
    negligible = (1 - top_p) / probabilities.shape[1]
    count = int((probabilities >= floor.clamp(min=negligible)).sum(1).max())
    largest, places = probabilities.topk(max(count, 1))
    largest[:, 1:] *= largest.cumsum(1)[:, :-1] < top_p
    return largest, places
