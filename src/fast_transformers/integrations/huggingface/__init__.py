"""Our attention inside models of the transformers library. Needs the extra `huggingface`."""

from importlib.util import find_spec

if find_spec("transformers") is None:
    raise ImportError(
        "transformers is not installed. Run: pip install 'fast-transformers-next[huggingface]'"
    )

from ..._accelerate.huggingface.routes import use_native_delta
from ._switch import use_attention

__all__ = ["use_attention", "use_native_delta"]
