"""The engines that people export to, each with torch's number of threads.

An encoder is a function from a batch to its last states. A generator is one from a batch, a number
of beams and a number of tokens to exactly so many new tokens for each text.
"""

import logging
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from stored import remembered, stored
from torch import Tensor, nn
from traffic import Batch, calibration, pretrained, tokenizer

Encoder = Callable[[Batch], Tensor]
Generator = Callable[[Batch, int, int], Tensor]


class _LastState(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        return self.model(input_ids, attention_mask=attention_mask).last_hidden_state


class _FusedAttention(nn.Module):
    """BERT's self attention as onnxruntime's own operator, without a mask.

    Its optimiser finds that in graphs from transformers 4, but not in those from 5.
    """

    def __init__(self, attention: Any) -> None:
        super().__init__()
        parts = attention.query, attention.key, attention.value
        self.weight = nn.Parameter(torch.cat([x.weight for x in parts]).T.contiguous())
        self.bias = nn.Parameter(torch.cat([x.bias for x in parts]))
        self.options = {"num_heads": attention.num_attention_heads}

    def forward(self, x: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
        name, inputs = "com.microsoft::Attention", (x, self.weight, self.bias)
        form = {"dtype": x.dtype, "shape": x.shape, "version": 1}
        return torch.onnx.ops.symbolic(name, inputs, self.options, **form), None


def _write_onnx(name: str, path: str) -> None:
    from onnxruntime.transformers.optimizer import FusionOptions, optimize_model

    model = pretrained(name, attn_implementation="eager")
    if model.config.model_type in ("bert", "roberta"):
        for layer in model.encoder.layer:
            layer.attention.self = _FusedAttention(layer.attention.self)
    fusions = FusionOptions("bert")
    # This fusion fails on a norm without a bias.
    fusions.enable_skip_layer_norm = getattr(model.config, "norm_bias", True)
    example, axes = (torch.randint(5, 1000, (2, 14)),), ({0: "batch", 1: "length"},)
    with tempfile.TemporaryDirectory() as folder:
        plain = f"{folder}/plain.onnx"
        torch.onnx.export(
            _LastState(model).eval(), example, plain, dynamic_shapes=axes, verbose=False
        )
        optimize_model(plain, optimization_options=fusions, opt_level=0).save_model_to_file(path)


def onnx_runtime(name: str, int8: bool = True) -> Encoder:
    """For texts without padding. With its fusions, and its dynamic quantisation, per channel."""
    import onnxruntime

    def write_int8(path: str) -> None:
        import onnx
        from onnxruntime.quantization import quantize_dynamic

        extra = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        # Left to itself it rounds the embeddings too, with one scale for a whole table.
        products = ["MatMul", "Attention"]
        quantize_dynamic(floats(), path, products, per_channel=True, extra_options=extra)

    floats = partial(stored, f"{name}.onnx", partial(_write_onnx, name))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    path = stored(f"{name}.int8.onnx", write_int8) if int8 else floats()
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda x: torch.from_numpy(session.run(None, {"input_ids": x["input_ids"].numpy()})[0])


def _write_openvino(name: str, inputs: tuple[str, ...], folder: str) -> None:
    import nncf
    import openvino

    nncf.set_log_level(logging.ERROR)
    data = [[batch[x].numpy() for x in inputs] for batch in calibration(name)]
    example = [torch.tensor(x).repeat(2, 1) for x in data[0]]
    for mask in example[1:]:
        mask[1, -1] = 0  # Or the trace could take the path for no padding.
    model = openvino.convert_model(_LastState(pretrained(name)).eval(), example_input=example)
    options = {"model_type": nncf.ModelType.TRANSFORMER, "subset_size": len(data)}
    model = nncf.quantize(model, nncf.Dataset(data), **options)
    openvino.save_model(model, f"{folder}/model.xml", compress_to_fp16=False)


def open_vino(name: str, like: Batch) -> Encoder:
    """In int8, calibrated by nncf. Compiled for the shape of `like`, and its padding if any."""
    import openvino

    inputs = ("input_ids",) if like["attention_mask"].all() else ("input_ids", "attention_mask")
    folder = stored(f"{name}.{inputs[-1]}.openvino", partial(_write_openvino, name, inputs))
    core = openvino.Core()
    model = core.read_model(f"{folder}/model.xml")
    model.reshape({i: list(like[x].shape) for i, x in enumerate(inputs)})
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    request = core.compile_model(model, "CPU", settings).create_infer_request()

    def encode(batch: Batch) -> Tensor:
        arrays = [batch[x].numpy() for x in inputs]
        return torch.from_numpy(request.infer(arrays, share_inputs=True, share_outputs=True)[0])

    return encode


def _ctranslate2(kind: Any, name: str) -> tuple[Any, dict[str, int]]:
    """The model in int8, and its vocabulary."""
    from ctranslate2.converters import TransformersConverter

    convert = partial(TransformersConverter(name).convert, quantization="int8")
    folder, threads = stored(f"{name}.ctranslate2", convert), torch.get_num_threads()
    vocabulary = remembered(f"{name}.vocabulary", lambda: tokenizer(name).get_vocab())
    return kind(folder, compute_type="int8", intra_threads=threads), vocabulary


def ctranslate2_t5(name: str) -> Generator:
    from ctranslate2 import Translator

    model, numbers = _ctranslate2(Translator, name)
    pieces = {number: piece for piece, number in numbers.items()}

    def generate(batch: Batch, beams: int, count: int) -> Tensor:
        texts = [[pieces[x] for x in text] for text in batch["input_ids"].tolist()]
        lengths = {"min_decoding_length": count, "max_decoding_length": count}
        results = model.translate_batch(texts, beam_size=beams, **lengths)
        return torch.tensor([[numbers[x] for x in one.hypotheses[0]] for one in results])

    return generate


def ctranslate2_whisper(name: str) -> Generator:
    from ctranslate2 import StorageView
    from ctranslate2.models import Whisper

    model, numbers = _ctranslate2(Whisper, name)
    prompt = [f"<|{x}|>" for x in ("startoftranscript", "en", "transcribe", "notimestamps")]
    banned = [-1, numbers["<|endoftext|>"]]  # −1 stands for the model's own list.

    def generate(batch: Batch, beams: int, count: int) -> Tensor:
        features = np.ascontiguousarray(batch["input_features"].numpy())
        # It gives at most half of `max_length` to new tokens.
        options = {"beam_size": beams, "max_length": 2 * count, "suppress_tokens": banned}
        results = model.generate(
            StorageView.from_array(features), len(features) * [prompt], **options
        )
        return torch.tensor([one.sequences_ids[0] for one in results])

    return generate
