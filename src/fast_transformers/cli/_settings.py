"""How the commands generate: as the checkpoint's generation config says, unless a flag differs."""

from typing import Any

from .._support.options import flag, real, whole_number
from ._arguments import NEW_TOKENS
from ._terminal import Failure

_TOP_K = 50  # What transformers samples with, if a checkpoint names none.
#: Settings that change transformers' text and that we lack, each with the value that does nothing.
LACKING: dict[str, Any] = {
    **dict.fromkeys(["num_beams", "num_beam_groups", "num_return_sequences"], 1),
    **dict.fromkeys(["encoder_repetition_penalty", "guidance_scale"], 1),
    **dict.fromkeys(["no_repeat_ngram_size", "encoder_no_repeat_ngram_size"], 0),
    **dict.fromkeys(["min_length", "min_new_tokens", "penalty_alpha"], 0),
    "token_healing": False,
    **dict.fromkeys(["bad_words_ids", "force_words_ids", "constraints", "sequence_bias"]),
    **dict.fromkeys(["suppress_tokens", "begin_suppress_tokens", "stop_strings", "max_time"]),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "dola_layers"]),
    **dict.fromkeys(["exponential_decay_length_penalty", "watermarking_config"]),
}
LACKING_IN_DRAWS = {"top_h": None, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}
_SHAPE_DRAWS = "top_k", "top_p", "min_p"


class Settings:
    """`flags` are None where the user gave none.

    Attributes:
        sampling: Arguments for `LanguageModel.stream`.
    """

    def __init__(self, config: dict[str, Any], **flags: Any) -> None:
        given = {name: x for name, x in flags.items() if x is not None}
        own = {name: x for name, x in config.items() if x is not None}
        samples = flag("do_sample", own.get("do_sample", False))
        chosen = ({"top_k": _TOP_K} if samples else {}) | own | given
        if "temperature" in given or samples:
            temperature = real("temperature", chosen.get("temperature", 1.0))
        elif given.keys() & _SHAPE_DRAWS:
            temperature = chosen.get("temperature") or 1.0
        else:
            temperature = 0.0
        _refuse_lacking(own, LACKING | (LACKING_IN_DRAWS if temperature else {}))
        self.sampling = {name: chosen.get(name) if temperature else None for name in _SHAPE_DRAWS}
        self.sampling["top_k"] = self.sampling["top_k"] or None  # 0 is no limit.
        self.sampling["temperature"] = temperature
        self.sampling["repetition_penalty"] = chosen.get("repetition_penalty")
        self._most_new, self._most_in_all = chosen.get("max_new_tokens"), own.get("max_length")

    def most_tokens(self, prompt_length: int) -> int:
        """How many may follow such a prompt."""
        if self._most_new is not None:
            return whole_number("max_new_tokens", self._most_new)
        if self._most_in_all is None:
            return NEW_TOKENS
        if (room := whole_number("max_length", self._most_in_all) - prompt_length) < 1:
            raise Failure(
                f"the prompt has {prompt_length:,} tokens, but max_length in the model's "
                f"generation config is {self._most_in_all:,}: give --max-new-tokens"
            )
        return room


def _refuse_lacking(config: dict[str, Any], idle: dict[str, Any]) -> None:
    if found := [name for name in idle if config.get(name, []) not in (idle[name], [], {})]:
        raise Failure(
            f"the model's generation config sets {', '.join(found)}, which this command cannot "
            "apply: add --no-generation-config to generate without that config"
        )
