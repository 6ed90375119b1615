"""Softmax attention in decoding, on short inputs, under a sparse mask, and beside runtimes."""

from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from works import E, H, L, Row, Work, qkv_inputs, random, work_of

_CACHE = 1, 8, 8192, 128  # (N,G,S,E)
_QUERY_HEADS = 32
_BLOCK = 128


def _ours() -> Any:
    return import_module("fast_transformers.functional").softmax_attention


def decode(dtype: torch.dtype, *, exact: bool) -> Work:
    q, k, v = (x.to(dtype) for x in random((1, _QUERY_HEADS, 1, _CACHE[3]), _CACHE, _CACHE))
    return work_of(_ours(), [x.transpose(1, 2) for x in (q, k, v)])


def read_cache(dtype: torch.dtype, *, exact: bool) -> Work:
    """All threads sum its bytes as float32, which spends no time on converting them."""
    cache = random((2, *_CACHE))[0].to(dtype).view(torch.float32)
    return work_of(torch.sum, [cache])


def short(batch: int, length: int, *, exact: bool) -> Work:
    """The bare call: at these sizes, even switching gradients off around it would count."""
    attend, (q, k, v) = _ours(), random(*3 * [(batch, length, H, E)])
    return lambda: [attend(q, k, v)]


def short_sdpa(batch: int, length: int, *, exact: bool) -> Work:
    q, k, v = (x.transpose(1, 2).contiguous() for x in random(*3 * [(batch, length, H, E)]))
    if exact:
        return lambda: [scaled_dot_product_attention(q, k, v).transpose(1, 2)]
    return lambda: [scaled_dot_product_attention(q, k, v)]


def _tenth_of_the_blocks() -> Tensor:
    blocks = L // _BLOCK
    places = torch.randperm(blocks**2, generator=torch.Generator().manual_seed(0))
    allowed = (places < blocks**2 / 10).view(blocks, blocks)
    return allowed.repeat_interleave(_BLOCK, 0).repeat_interleave(_BLOCK, 1)


def dense(*, exact: bool, sparse: bool = False) -> Work:
    mask = _tenth_of_the_blocks() if sparse else None
    return work_of(partial(_ours(), mask=mask), qkv_inputs())


def onnx_runtime(*, exact: bool) -> Work:
    """Its own fused operator, which takes (N, L, H·E)."""
    import onnxruntime
    from onnx import TensorProto, helper

    q, k, v, y = (
        helper.make_tensor_value_info(x, TensorProto.FLOAT, (1, L, H * E)) for x in "qkvy"
    )
    node = helper.make_node("MultiHeadAttention", "qkv", "y", domain="com.microsoft", num_heads=H)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "attention", [q, k, v], [y])
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    inputs = {name: x.flatten(2).numpy() for name, x in zip("qkv", qkv_inputs(), strict=True)}
    return lambda: [torch.from_numpy(session.run(None, inputs)[0]).view(1, L, H, E)]


def open_vino(*, exact: bool) -> Work:
    """Held to float32: it would otherwise choose bfloat16 where the processor has that."""
    import openvino
    from openvino import opset13

    inputs = [x.transpose(1, 2).contiguous().numpy() for x in qkv_inputs()]
    q, k, v = (opset13.parameter(x.shape, openvino.Type.f32) for x in inputs)
    model = openvino.Model(opset13.scaled_dot_product_attention(q, k, v), [q, k, v])
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_HYPER_THREADING": True,  # Or it may take fewer threads than the other sides.
    }
    compiled = openvino.Core().compile_model(model, "CPU", settings)
    run = partial(compiled, inputs, share_inputs=True, share_outputs=True)
    return lambda: [torch.from_numpy(run()[0]).transpose(1, 2)]


def _decoding(name: str, dtype: torch.dtype) -> Row:
    peers = {"reading the cache": partial(read_cache, dtype)}
    operations = 4 * _QUERY_HEADS * _CACHE[2] * _CACHE[3]
    return Row(name, partial(decode, dtype), peers, operations, same_result=False)


_FULL = 4 * H * E * L * L

ROWS = [
    _decoding("one query on 8,192 keys", torch.float32),
    _decoding("one query on 8,192 keys, bfloat16", torch.bfloat16),
    *(
        Row(
            f"softmax, {length} tokens, batch {batch}",
            partial(short, batch, length),
            {"SDPA": partial(short_sdpa, batch, length)},
            4 * batch * H * E * length**2,
        )
        for batch in (1, 32)
        for length in (16, 32, 64)
    ),
    Row(
        "block-sparse mask, a tenth",
        partial(dense, sparse=True),
        {"ours, no mask": dense},
        _FULL / 10,
        same_result=False,
    ),
    Row("softmax beside onnxruntime", dense, {"onnxruntime": onnx_runtime}, _FULL),
    Row("softmax beside OpenVINO", dense, {"OpenVINO": open_vino}, _FULL),
]
