"""A Llama of transformers, run by llama.cpp as `make peers` built it for this machine."""

import ctypes
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stored import stored
from traffic import pretrained

_BUILD = Path(__file__).parent.parent / "build/llama"
Generate = Callable[[list[int], int], list[int]]


def greedy_generator(model: Any, q8_0: bool = False) -> Generate:
    """(prompt, count) ↦ new tokens, with weights and cache in the model's dtype.

    With `q8_0`, the weights are in that format, and the cache has llama.cpp's default, float16.
    """
    sys.path.append(str(_BUILD))
    cache = {} if q8_0 else dict.fromkeys(("type_k", "type_v"), _ggml_type(model.dtype))
    with tempfile.TemporaryDirectory() as folder:
        _write_gguf(model, path := f"{folder}/model.gguf", q8_0)
        return _load(path, **cache)


def stored_q8_0(name: str) -> Generate:
    """The same for a published model in Q8_0, which is converted only once."""
    # On short texts its flash attention is the faster.
    return _load(_q8_0_file(name), flash_attn=True)


def steps_after(name: str, prompt: list[int], count: int) -> Callable[[], None]:
    """`count` steps after a long prompt, where it is faster without its flash attention.

    Reading the prompt takes it minutes, so its state is stored.
    """
    peer = _peer(_q8_0_file(name), n_ctx=len(prompt) + count, flash_attn=False)
    import llama_cpp

    tokens = (llama_cpp.llama_token * len(prompt))(*prompt)

    def write(path: str) -> None:
        peer.eval(prompt)
        llama_cpp.llama_state_save_file(peer.ctx, path.encode(), tokens, len(prompt))

    path, read = stored(f"{name}.{len(prompt)}.state", write), ctypes.c_size_t()
    given = peer.ctx, path.encode(), tokens, len(prompt), ctypes.byref(read)
    if not llama_cpp.llama_state_load_file(*given):
        raise SystemExit(f"llama.cpp cannot read {path}. Delete it.")

    def steps() -> None:
        peer.n_tokens = len(prompt)  # `eval` drops whatever follows from the cache.
        for token in prompt[:count]:
            peer.eval([token])

    return steps


def _q8_0_file(name: str) -> str:
    sys.path.append(str(_BUILD))

    def write(path: str) -> None:
        _write_gguf(pretrained(name, "AutoModelForCausalLM"), path, q8_0=True)

    return stored(f"{name}.q8_0.gguf", write)


def _peer(path: str, **options: Any) -> Any:
    import llama_cpp

    threads = dict.fromkeys(("n_threads", "n_threads_batch"), torch.get_num_threads())
    return llama_cpp.Llama(path, use_mmap=False, verbose=False, **threads, **options)


def _load(path: str, **options: Any) -> Generate:
    import llama_cpp

    peer = _peer(path, n_ctx=1024, **options)

    def generate(prompt: list[int], count: int) -> list[int]:
        peer.reset()
        new: list[int] = []
        for _ in range(count):
            peer.eval(new[-1:] or prompt)
            logits = llama_cpp.llama_get_logits_ith(peer.ctx, -1)
            new.append(int(np.ctypeslib.as_array(logits, (peer.n_vocab(),)).argmax()))
        return new

    return generate


def _ggml_type(dtype: torch.dtype) -> Any:
    from gguf import GGMLQuantizationType

    return GGMLQuantizationType[{torch.float32: "F32", torch.bfloat16: "BF16"}[dtype]]


def _write_gguf(model: Any, path: str, q8_0: bool) -> None:
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, x in model.requires_grad_(False).named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring channels, and transformers those half a head apart.
            x = x.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        x = x.float() if x.dim() == 1 else x  # Its norms take only float32.
        data, kind = x.view(torch.uint8).numpy(), _ggml_type(x.dtype)
        if q8_0 and x.dim() == 2:
            kind = gguf.GGMLQuantizationType.Q8_0
            data = gguf.quantize(x.float().numpy(), kind)
        writer.add_tensor(names.get_name(name, [".weight"]), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
