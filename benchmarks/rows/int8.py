"""Encoders and a cache in eight bits. quality.py has what the rounding costs."""

import tempfile
from functools import partial
from typing import Any

import torch
from rows.accelerate import BERT_BASE, MINILM, encoder
from works import E, H, Row, Work, random


def in_torch(sizes: dict[str, Any], shape: tuple[int, int], int8: bool, *, exact: bool) -> Work:
    from fast_transformers import quantize

    model, work = encoder(sizes, *shape, exact)
    if int8:
        quantize(model)
    return work


def in_onnx_runtime(sizes: dict[str, Any], shape: tuple[int, int], *, exact: bool) -> Work:
    """With its own fusions for BERT, and its dynamic quantisation, per channel."""
    if exact:
        return list
    import onnx
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    model, tokens = encoder(sizes, *shape, exact)[0], torch.randint(1000, shape)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        floats, rounded = f"{folder}/floats.onnx", f"{folder}/int8.onnx"
        torch.onnx.export(model, (tokens,), floats, dynamo=True, verbose=False)
        optimize_model(floats, opt_level=0).save_model_to_file(floats)
        extra = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantize_dynamic(floats, rounded, per_channel=True, extra_options=extra)
        session = onnxruntime.InferenceSession(rounded, options, ["CPUExecutionProvider"])
    inputs = {session.get_inputs()[0].name: tokens.numpy()}
    return lambda: [torch.from_numpy(session.run(None, inputs)[0])]


def one_query(int8: bool, *, exact: bool) -> Work:
    from fast_transformers.functional import softmax_attention
    from fast_transformers.functional.int8 import cache_rows

    q, *cache = random((1, 1, H, E), *2 * [(1, H, 8192, E)])
    k, v = ((cache_rows(x) if int8 else x).transpose(1, 2) for x in cache)
    return lambda: [softmax_attention(q, k, v)]


def _encoder_row(name: str, *work: Any) -> Row:
    peers = {
        "untouched": partial(in_torch, *work, False),
        "onnxruntime, int8": partial(in_onnx_runtime, *work),
    }
    return Row(name, partial(in_torch, *work, True), peers, same_result=False, every_peer=True)


ROWS = [
    _encoder_row("int8 BERT-base, 8 × 512", BERT_BASE, (8, 512)),
    _encoder_row("int8 MiniLM, 32 × 128", MINILM, (32, 128)),
    Row(
        "int8 cache of 8,192, one query",
        partial(one_query, True),
        {"ours, float32": partial(one_query, False)},
        same_result=False,
    ),
]
