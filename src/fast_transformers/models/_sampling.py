"""From logits to the next token."""

import torch
from torch import Tensor

from .._support.options import plain, real, whole_number
from ..backends import native
from ..functional.dense import suits_kernel

_FLOAT32 = torch.finfo(torch.float32)


class Sampler:
    """Applies the temperature, then top-k, then top-p, and draws."""

    def __init__(
        self,
        temperature: float,
        top_k: int | None,
        top_p: float | None,
        generator: torch.Generator | None,
    ) -> None:
        self.temperature = float(real("temperature", plain(temperature)))
        self.top_k = None if top_k is None else whole_number("top_k", top_k)
        self.top_p = 1.0 if top_p is None else float(real("top_p", top_p))
        self.generator = generator
        if self.temperature < 0:
            raise ValueError(f"temperature is {temperature}, but must be at least 0.")
        if not 0 <= self.top_p <= 1:
            raise ValueError(f"top_p is {top_p}, but must be between 0 and 1.")
        if generator is not None and not isinstance(generator, torch.Generator):
            raise TypeError(
                f"generator is {generator!r}, but must be torch.Generator().manual_seed(seed)."
            )

    @property
    def options(self) -> tuple[float, int | None, float]:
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
        temperature = min(max(self.temperature, _FLOAT32.tiny), _FLOAT32.max)
        top_k = self.top_k if self.top_k is not None and self.top_k < logits.shape[1] else 0
        if suits_kernel(logits):
            options = {"temperature": temperature, "top_k": top_k, "top_p": self.top_p}
            return native.sample(logits, shares, **options)
        logits = logits if logits.dtype is torch.float64 else logits.float()
        largest, best = logits.max(1, keepdim=True)
        if shares is None or not largest.isfinite().all():
            return best.where(largest.isfinite(), -1)[:, 0]
        logits, tokens = logits.topk(top_k) if top_k else (logits, None)
        weights = ((logits - largest) / temperature).softmax(1)
        if self.top_p < 1:
            weights, places = _nucleus(weights, self.top_p)
            tokens = places if tokens is None else tokens.gather(1, places)
        totals = weights.cumsum(1)
        drawn = torch.searchsorted(totals, shares[:, None].to(totals) * totals[:, -1:])
        return (drawn if tokens is None else tokens.gather(1, drawn))[:, 0]


def listed(chosen: Tensor) -> list[int]:
    if min(tokens := chosen.tolist()) < 0:
        raise FloatingPointError(
            "The model's logits are not finite. Check its weights, or use a wider dtype."
        )
    return tokens


def _nucleus(probabilities: Tensor, top_p: float) -> tuple[Tensor, Tensor]:
    """The largest probabilities, with zeros after those that reach `top_p`, and their places."""
    # Those below this add up to less than 1 − top_p, so they need not be sorted.
    negligible = (1 - top_p) / probabilities.shape[1]
    count = int((probabilities >= negligible).sum(1).max())
    largest, places = probabilities.topk(max(count, 1))
    largest[:, 1:] *= largest.cumsum(1)[:, :-1] < top_p
    return largest, places
