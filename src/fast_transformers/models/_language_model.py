"""An embedding, a causal stack and a head."""

from collections.abc import Iterable, Iterator
from os import PathLike
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._layers.dense import project
from .._masks.lengths import padding_mask
from .._masks.objects import MaskLike
from .._support.int8_mark import is_marked
from .._support.options import flag, whole_number
from .._support.values import require
from ..functional.checks import checked_cu_seqlens
from ..functional.rotary import token_positions
from ..masking import TriangularCausalMask
from ..transformers import TransformerEncoder
from . import _exporting, _loading, _loss, _saving
from ._causality import check_causal, refuse_leaky_types
from ._checkpoint import Checkpoint
from ._decoding import Decoder, Request, Step, steps, too_long
from ._prompt_cache import PromptCache
from ._sampling import Sampler
from ._stepping import calls_own_forward
from ._tokens import Prompts, checked_prompts, checked_stop_tokens, token_ids

_Model = TypeVar("_Model", bound="LanguageModel")


class LanguageModel(nn.Module):
    """Predicts each token from those before it: head(encoder(embedding(tokens))).

    Args:
        vocab_size: Tokens are the numbers from 0 to vocab_size − 1.
        encoder: A TransformerEncoder. It always runs under a causal mask, and is refused if it
            would see the future even so. Positions are its business: `rotary`, say.
            Only a published model may have an `input_layer` before it, which scales the embeddings
            or adds learned positions.
        tie_embeddings: The head shares the embedding's weight.
        d_model: The encoder's width. It is needed only if its layers are not the library's.

    Attributes:
        stop_tokens: The tokens that end a text, as a checkpoint names them. They are saved with
            the model, and take effect when passed to `generate`.
        trained_length: The most positions that a checkpoint was made for, or None.
        generation_config: A checkpoint's generation settings, as a dict under transformers' names,
            or None. The commands start from them, but `generate` heeds only its arguments.
        special_tokens: The fields of a checkpoint's config such as `bos_token_id`, or None.
    """

    trained_length: int | None = None
    generation_config: dict[str, Any] | None = None
    special_tokens: dict[str, Any] | None = None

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
        # torch 2.9 cannot trace the second, which it takes for this property.
        return getattr(embedding, "num_embeddings", 0) or vars(self)["vocab_size"]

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
        return project(self.head, self._encoded(tokens, length_mask, cu_seqlens))

    def _encoded(self, tokens: Tensor, length_mask: MaskLike, cu_seqlens: Tensor | None) -> Tensor:
        refuse_leaky_types(self.encoder)
        tokens = token_ids(tokens, "tokens", 2)
        if (real := padding_mask(length_mask, tokens, "length_mask")) is not None:
            tokens = tokens.where(real, 0)
        x = self.embedding(token_ids(tokens, "tokens", 2, self.vocab_size))
        if (input_layer := self._modules.get("input_layer")) is not None:
            x = input_layer(x, self._positions(x, real, cu_seqlens))
        causal = TriangularCausalMask(x.shape[1], device=x.device)
        packing = {} if cu_seqlens is None else {"cu_seqlens": cu_seqlens}
        return self.encoder(x, causal, length_mask, **packing)  # type: ignore[no-any-return]

    def _positions(self, x: Tensor, real: Tensor | None, cu_seqlens: Tensor | None) -> Tensor:
        positions = token_positions(x, real, checked_cu_seqlens(cu_seqlens, x, x))
        positions = positions if real is None else positions * real
        if (limit := self._position_limit) is not None:
            require((positions < limit).all(), too_long(limit), ValueError)
        return positions

    @property
    def _position_limit(self) -> int | None:
        """How many tokens of a text it can read, if it has learned a vector for each position."""
        table = getattr(self._modules.get("input_layer"), "positions", None)
        return getattr(table, "num_embeddings", None)

    def loss(
        self,
        tokens: Tensor,
        length_mask: MaskLike = None,
        cu_seqlens: Tensor | None = None,
        targets: Tensor | None = None,
    ) -> Tensor:
        """The mean cross entropy, a scalar. It holds few logits at a time, in training too.

        Each real token predicts the next real one of its own document. The first three arguments
        are those of `forward`. If that is overridden or hooked, or the head is anything but a plain
        Linear, `forward` runs on the whole batch, and holds them all.

        Args:
            targets: Integers (N, L): what each position predicts instead, or −100 for nothing.
        """
        tokens = token_ids(tokens, "tokens", 2)
        real = padding_mask(length_mask, tokens, "length_mask")
        is_own = calls_own_forward(self, LanguageModel) and _loss.treats_rows_alone(self.head)
        given = {"length_mask": length_mask, "cu_seqlens": cu_seqlens}
        if is_own:
            x = self._encoded(tokens, length_mask, cu_seqlens)
        else:
            x = self(tokens, **{name: x for name, x in given.items() if x is not None})
        targets = _loss.checked_targets(targets, tokens, real, cu_seqlens, self.vocab_size)
        x, targets = x[targets != _loss.NO_TARGET], targets[targets != _loss.NO_TARGET]
        if is_own:
            return _loss.head_loss(self.head, x, targets, self.vocab_size) / len(targets)
        return _loss.total_loss(x, targets) / len(targets)

    def generate(
        self,
        prompts: Prompts,
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        stop_tokens: Iterable[int] = (),
        generator: torch.Generator | None = None,
        *,
        repetition_penalty: float | None = None,
        min_p: float | None = None,
        cache: PromptCache | None = None,
        cache_dtype: torch.dtype | None = None,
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
            repetition_penalty: Before all else, it divides the positive logits of the tokens in
                a text, its prompt included, and multiplies the negative ones.
            min_p: After all else, drop the tokens below this share of the largest probability.
            cache: Remembers what was read, so that the next call goes on from the start it shares.
            cache_dtype: torch.int8 rounds the keys and values of softmax layers to eight bits.
        """
        sampler = Sampler(temperature, top_k, top_p, generator, repetition_penalty, min_p)
        request = self._request(prompts, max_new_tokens, sampler, stop_tokens, cache, cache_dtype)
        limit, longest = self._position_limit, max(map(len, request.prompts), default=0)
        if limit is not None and not request.stops and longest + request.most_tokens - 1 > limit:
            advice = f"The longest prompt leaves room for max_new_tokens={limit + 1 - longest}."
            raise ValueError(f"{too_long(limit)} {advice}")
        results: list[list[int]] = [[] for _ in prompts]
        for step in steps(self, request, watchful=False):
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
        *,
        repetition_penalty: float | None = None,
        min_p: float | None = None,
        cache: PromptCache | None = None,
        cache_dtype: torch.dtype | None = None,
    ) -> Iterator[Step]:
        """`generate`, step by step: a list with a token per prompt, or None once it has stopped."""
        sampler = Sampler(temperature, top_k, top_p, generator, repetition_penalty, min_p)
        request = self._request(prompts, max_new_tokens, sampler, stop_tokens, cache, cache_dtype)
        return steps(self, request, watchful=True)

    def _request(
        self,
        prompts: Prompts,
        count: int,
        sampler: Sampler,
        stops: Iterable[int],
        cache: Any,
        cache_dtype: Any,
    ) -> Request:
        rows = checked_prompts(prompts, self.vocab_size)
        if (limit := self._position_limit) is not None and any(len(x) > limit for x in rows):
            raise ValueError(too_long(limit))
        count = whole_number("max_new_tokens", count, minimum=0)
        if cache is not None and not isinstance(cache, PromptCache):
            raise TypeError(f"cache is {cache!r:.40}, but must be a PromptCache().")
        if cache_dtype not in (None, torch.int8):
            raise ValueError(f"cache_dtype is {cache_dtype!r}, but must be torch.int8 or None.")
        self._decoding()  # It refuses a stack that sees the future.
        stops = checked_stop_tokens(stops, self.vocab_size)
        return Request(
            rows, count, sampler, stops, cache, cache_dtype is not None or is_marked(self)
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
        quantize: bool = False,
    ) -> _Model:
        """A Llama, Mistral, Qwen, Gemma 3 or GPT-2, or a model of `save_pretrained`, in eval mode.

        Args:
            name_or_folder: A folder, or else the name of a model on Hugging Face's hub.
            dtype: Of the weights. By default float32, or what `save_pretrained` was given.
            revision: A branch, tag or commit on the hub.
            quantize: Store the weights in int8 as they are read, as `quantize` would afterwards.
        """
        if dtype not in (None, torch.float32, torch.bfloat16, torch.float16, torch.float64):
            raise ValueError(f"dtype is {dtype!r}, but must be one such as torch.bfloat16.")
        quantize = flag("quantize", quantize)
        checkpoint = Checkpoint(name_or_folder, revision)
        if _saving.is_ours(checkpoint):
            return _saving.load(cls, checkpoint, dtype, quantize).eval()
        model: _Model = _loading.load(cls, checkpoint, dtype or torch.float32, quantize)
        return model.eval()

    def save_pretrained(
        self, folder: str | PathLike[str], format: str = "fast-transformers"
    ) -> None:
        """Writes config.json and model.safetensors. If that fails, what was there stays.

        It replaces a checkpoint of its own, and raises FileExistsError for anybody else's.

        Args:
            format: With "transformers", a model that still is of a published family is written so
                that transformers loads it, with its generation_config.json. For any other, a
                ValueError names what is in the way.
        """
        if format == "transformers":
            _saving.write(folder, *_exporting.as_transformers(self, LanguageModel))
        elif format == "fast-transformers":
            _saving.save(self, folder)
        else:
            raise ValueError(
                f'format is {format!r}, but must be "fast-transformers" or "transformers".'
            )

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        state.pop("_decoder", None)
        return state


def _width_of(encoder: TransformerEncoder) -> int:
    for layer in encoder.layers:
        network = getattr(layer, "feed_forward", None)
        first = getattr(layer, "linear1", getattr(network, "up", None))
        if width := getattr(first, "in_features", None):
            return int(width)
    raise ValueError("d_model is missing, and the layers of this encoder do not show their width.")
