"""Whisper (Radford et al. 2023): BART with its norms in front. Its own modules embed the sound."""

from typing import Any

from torch import Tensor
from torch.nn.functional import gelu

from . import bart

_SHARED: dict[str, Any] = {
    "fixed": {"position_offset": None, "first_norm": None, "norm_first": True},
    "modules": {"stack.norm": "layer_norm"},
    # It has a scale_embedding, and does not use it.
    "harmless": f"""{bart.HARMLESS} vocab_size scale_embedding num_mel_bins max_source_positions
        max_target_positions suppress_tokens begin_suppress_tokens use_weighted_layer_sum
        classifier_proj_size median_filter_width apply_spec_augment mask_time_prob mask_time_length
        mask_time_min_masks mask_feature_prob mask_feature_length mask_feature_min_masks""",
}


def _frames(encoder: Any, features: Tensor) -> Tensor:
    length = encoder.config.max_source_positions * encoder.conv1.stride[0] * encoder.conv2.stride[0]
    if features.shape[-1] != length:
        raise ValueError(
            f"input_features has {features.shape[-1]} frames, but Whisper needs {length}. Pad them."
        )
    return gelu(encoder.conv2(gelu(encoder.conv1(features)))).transpose(1, 2).contiguous()


ENCODER = bart.ENCODER.but(
    "whisper.WhisperEncoder",
    fields={"vocabulary": None, "scales_tokens": None, "learned_positions": "max_source_positions"},
    embed=_frames,
    ignores=("real", "positions"),
    **_SHARED,
)
DECODER = bart.DECODER.but(
    "whisper.WhisperDecoder",
    fields={"scales_tokens": None, "learned_positions": "max_target_positions"},
    ignores=("memory_real",),
    **_SHARED,
)
