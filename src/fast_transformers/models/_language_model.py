"""An embedding, a causal stack and a head."""

from collections.abc import Iterable, Iterator
from os import PathLike
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._layers.dense import project
from .._layers.lengths import padding_mask
from .._layers.mask_objects import MaskLike
from .._support.options import flag, whole_number
from ..masking import TriangularCausalMask
from ..transformers import TransformerEncoder
from . import _families, _saving
from ._causality import check_causal, refuse_leaky_types
from ._checkpoint import Checkpoint
from ._decoding import Decoder, Step, steps
from ._sampling import Sampler
from ._tokens import Prompts, checked_prompts, checked_stop_tokens, token_ids

_Model = TypeVar("_Model", bound="LanguageModel")


class LanguageModel(nn.Module):
    """Predicts each token from those before it: head(encoder(embedding(tokens))).

    Args:
        vocab_size: Tokens are the numbers from 0 to vocab_size − 1.
        encoder: A TransformerEncoder. It always runs under a causal mask, and is refused if it
            would see the future even so. Positions are its business: `rotary`, say.
        tie_embeddings: The head shares the embedding's weight.
        d_model: The encoder's width. It is needed only if its layers are not the library's.

    Attributes:
        stop_tokens: The tokens that end a text, as a checkpoint names them. They are saved with
            the model, and take effect when passed to `generate`.
    """

    def __init__(
        self,
        vocab_size: int,
        encoder: TransformerEncoder,
        tie_embeddings: bool = False,
        *,
        d_model: int | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(encoder, TransformerEncoder):
            raise TypeError(
                f"encoder is a {type(encoder).__name__}, but must be a TransformerEncoder, as "
                "TransformerEncoderBuilder's get() returns."
            )
        self.vocab_size = whole_number("vocab_size", vocab_size)
        self.stop_tokens: tuple[int, ...] = ()
        width = _width_of(encoder) if d_model is None else whole_number("d_model", d_model)
        like = next(encoder.parameters(), torch.empty(0))
        self.embedding = nn.Embedding(self.vocab_size, width, device=like.device, dtype=like.dtype)
        self.encoder = encoder
        self.head = nn.Linear(width, self.vocab_size, False, like.device, like.dtype)
        if flag("tie_embeddings", tie_embeddings):
            # The embedding's own scale would make the first logits √d_model times too large.
            nn.init.normal_(self.embedding.weight, std=width**-0.5)
            self.head.weight = self.embedding.weight
        check_causal(encoder, width)

    @property
    def vocab_size(self) -> int:
        """That of the embedding, which may have been replaced by a larger one."""
        embedding = self._modules.get("embedding")
        return getattr(embedding, "num_embeddings", vars(self)["vocab_size"])  # type: ignore[no-any-return]

    @vocab_size.setter
    def vocab_size(self, size: int) -> None:
        vars(self)["vocab_size"] = size

    def forward(
        self, tokens: Tensor, length_mask: MaskLike = None, cu_seqlens: Tensor | None = None
    ) -> Tensor:
        """The logits (N, L, vocab_size) of the token after each of `tokens`.

        Args:
            tokens: Integers (N, L).
            length_mask: (N, L): the real tokens. Padding may hold any number.
            cu_seqlens: The boundaries [0, ..., L] of documents packed along L, with N = 1.
        """
        refuse_leaky_types(self.encoder)
        tokens = token_ids(tokens, "tokens", 2)
        if (real := padding_mask(length_mask, tokens, "length_mask")) is not None:
            tokens = tokens.where(real, 0)
        x = self.embedding(token_ids(tokens, "tokens", 2, self.vocab_size))
        causal = TriangularCausalMask(x.shape[1], device=x.device)
        packing = {} if cu_seqlens is None else {"cu_seqlens": cu_seqlens}
        return project(self.head, self.encoder(x, causal, length_mask, **packing))

    def generate(
        self,
        prompts: Prompts,
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        stop_tokens: Iterable[int] = (),
        generator: torch.Generator | None = None,
    ) -> list[list[int]]:
        """The new tokens of each prompt. Dropout is off, whatever the model's mode.

        Args:
            prompts: Integers (N, L), or a list of token lists of any lengths but 0.
            max_new_tokens: The most tokens to add to a prompt.
            temperature: Divides the logits. 0 takes the likeliest token.
            top_k: Draw only from this many of the likeliest tokens.
            top_p: Of those, only from the fewest whose probabilities add up to this share.
            stop_tokens: A prompt's result ends with the first of these that it draws.
            generator: The source of the draws; by default torch's own.
        """
        sampler = Sampler(temperature, top_k, top_p, generator)
        drawn = self._steps(prompts, max_new_tokens, sampler, stop_tokens, watchful=False)
        results: list[list[int]] = [[] for _ in prompts]
        for step in drawn:
            for result, token in zip(results, step, strict=True):
                if token is not None:
                    result.append(token)
        return results

    def stream(
        self,
        prompts: Prompts,
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        stop_tokens: Iterable[int] = (),
        generator: torch.Generator | None = None,
    ) -> Iterator[Step]:
        """`generate`, step by step: a list with a token per prompt, or None once it has stopped."""
        sampler = Sampler(temperature, top_k, top_p, generator)
        return self._steps(prompts, max_new_tokens, sampler, stop_tokens, watchful=True)

    def _steps(
        self, prompts: Prompts, count: int, sampler: Sampler, stops: Iterable[int], watchful: bool
    ) -> Iterator[Step]:
        rows = checked_prompts(prompts, self.vocab_size)
        count = whole_number("max_new_tokens", count, minimum=0)
        self._decoding()  # It refuses a stack that sees the future.
        return steps(
            self, rows, count, sampler, checked_stop_tokens(stops, self.vocab_size), watchful
        )

    def _decoding(self) -> Decoder:
        # In a list, so that the guard does not take a new one for a change to the model.
        kept = vars(self).get("_decoder")
        if kept is None or kept[0] != id(self):
            kept = vars(self)["_decoder"] = [id(self), None]
        if kept[1] is None or not kept[1].guard.holds():
            kept[1] = Decoder(self, LanguageModel)
        return kept[1]  # type: ignore[no-any-return]

    @property
    def _width(self) -> int:
        known = getattr(self.embedding, "embedding_dim", getattr(self.head, "in_features", None))
        return known or _width_of(self.encoder)

    def _saved_options(self) -> dict[str, Any]:
        weights = [getattr(x, "weight", None) for x in (self.embedding, self.head)]
        return {"d_model": self._width, "tie_embeddings": weights[0] is weights[1] is not None}

    @classmethod
    def from_pretrained(
        cls: type[_Model],
        name_or_folder: str | PathLike[str],
        dtype: torch.dtype | None = None,
        *,
        revision: str | None = None,
    ) -> _Model:
        """A Llama, Qwen2, Qwen3 or Qwen3.5 text model, or one of `save_pretrained`, in eval mode.

        Args:
            name_or_folder: A folder, or else the name of a model on Hugging Face's hub.
            dtype: Of the weights. By default float32, or what `save_pretrained` was given.
            revision: A branch, tag or commit on the hub.
        """
        if dtype not in (None, torch.float32, torch.bfloat16, torch.float16, torch.float64):
            raise ValueError(f"dtype is {dtype!r}, but must be one such as torch.bfloat16.")
        checkpoint = Checkpoint(name_or_folder, revision)
        if _saving.is_ours(checkpoint):
            return _saving.load(cls, checkpoint, dtype).eval()
        model: _Model = _families.load(cls, checkpoint, dtype or torch.float32)
        return model.eval()

    def save_pretrained(self, folder: str | PathLike[str]) -> None:
        """Writes config.json and model.safetensors. If that fails, what was there stays.

        It replaces a checkpoint of its own, and raises FileExistsError for anybody else's.
        """
        _saving.save(self, folder)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        state.pop("_decoder", None)
        return state


def _width_of(encoder: TransformerEncoder) -> int:
    for layer in encoder.layers:
        if width := getattr(getattr(layer, "linear1", None), "in_features", None):
            return int(width)
    raise ValueError("d_model is missing, and the layers of this encoder do not show their width.")
