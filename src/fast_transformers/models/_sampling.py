"""From logits to the next token."""

import math

import torch
from torch import Tensor

from .._support.options import plain, real, whole_number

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

    def __call__(self, logits: Tensor) -> Tensor:
        """Logits (N, vocab_size) give int64 (N,)."""
        logits = logits if logits.dtype is torch.float64 else logits.float()
        if self.temperature == 0 and logits.is_cpu:
            # torch's argmax does not use the CPU's vector instructions, and NumPy's does.
            rows = logits.numpy()
            best = rows.argmax(1)  # That of a NaN, if there is one.
            _check_finite(all(math.isfinite(row[i]) for row, i in zip(rows, best, strict=True)))
            return torch.from_numpy(best)
        largest = logits.amax(1, keepdim=True)
        _check_finite(bool(largest.isfinite().all()))
        if self.temperature == 0:
            return logits.argmax(1)
        tokens = None
        if self.top_k is not None and self.top_k < logits.shape[1]:
            logits, tokens = logits.topk(self.top_k)
        temperature = min(max(self.temperature, _FLOAT32.tiny), _FLOAT32.max)
        weights = ((logits - largest) / temperature).softmax(1)
        if self.top_p < 1:
            weights, places = _nucleus(weights, self.top_p)
            tokens = places if tokens is None else tokens.gather(1, places)
        drawn = self._draw(weights)
        return (drawn if tokens is None else tokens.gather(1, drawn))[:, 0]

    def _draw(self, weights: Tensor) -> Tensor:
        """(N, 1), from one random number a row, where `multinomial` takes one for each weight."""
        device = weights.device if self.generator is None else self.generator.device
        # Within (0, 1], so that it lands on no weight of zero at either end.
        share = 1 - torch.rand(
            len(weights), 1, generator=self.generator, dtype=torch.float32, device=device
        )
        totals = weights.cumsum(1)
        return torch.searchsorted(totals, share.to(totals) * totals[:, -1:])


def _check_finite(holds: bool) -> None:
    if not holds:
        raise FloatingPointError(
            "The model's logits are not finite. Check its weights, or use a wider dtype."
        )


def _nucleus(probabilities: Tensor, top_p: float) -> tuple[Tensor, Tensor]:
    """The largest probabilities, with zeros after those that reach `top_p`, and their places."""
    # Those below this add up to less than 1 − top_p, so they need not be sorted.
    negligible = (1 - top_p) / probabilities.shape[1]
    count = int((probabilities >= negligible).sum(1).max())
    largest, places = probabilities.topk(max(count, 1))
    largest[:, 1:] *= largest.cumsum(1)[:, :-1] < top_p
    return largest, places
