"""Marian (Junczys-Dowmunt et al. 2018): BART, with frozen positions and no norm on them."""

from . import bart

_FIXED = {"position_offset": None, "first_norm": None}
_HARMLESS = f"{bart.HARMLESS} decoder_vocab_size share_encoder_decoder_embeddings"

ENCODER = bart.ENCODER.but("marian.MarianEncoder", fixed=_FIXED, harmless=_HARMLESS)
DECODER = bart.DECODER.but(
    "marian.MarianDecoder", fixed=_FIXED | {"scales_vectors": True}, harmless=_HARMLESS
)
