"""What surrounds the attention: a training step, and the full encoder beside inference engines."""

from functools import partial
from typing import Any

import torch
from works import (
    ORIGINAL,
    E,
    H,
    Row,
    Work,
    built,
    encoder,
    random,
    seeded,
    torch_encoder,
    torch_model,
)

_X = 4, 1000, H * E
_DENSE = 4 * 4000 * 2 * (4 * 512 * 512 + 2 * 512 * 1024)
_ATTENTION = {"linear": 4 * 4 * 4000 * H * E * E, "full": 4 * 4 * 4000 * H * E * 1000}


def training_step(kind: str, *, exact: bool) -> Work:
    """Forward and backward, with the builder's dropout of 0.1 and no optimiser."""
    model = seeded(built("TransformerEncoderBuilder", kind, 4, E)).train(not exact)
    if exact:  # At ReLU's kink, a rounding error switches a whole term of the gradient.
        for layer in model.layers:
            layer.activation = torch.nn.functional.gelu
    x, gradient = random(*2 * [(1, 200, H * E) if exact else _X])
    first = model.layers[0]

    def step() -> list[torch.Tensor]:
        model.zero_grad()
        model(x).backward(gradient)
        return [first.attention.value_projection.weight.grad, first.norm1.weight.grad]

    return step


def _exported(x: torch.Tensor) -> Any:
    """torch's own encoder with our weights, as the bytes of an ONNX model."""
    program = torch.onnx.export(torch_model(), (x,), dynamo=True, verbose=False)
    return program.model_proto.SerializeToString()


def onnx_runtime(*, exact: bool) -> Work:
    import onnxruntime

    (x,), options = random(_X), onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(_exported(x), options, ["CPUExecutionProvider"])
    inputs = {session.get_inputs()[0].name: x.numpy()}
    return lambda: [torch.from_numpy(session.run(None, inputs)[0])]


def open_vino(*, exact: bool) -> Work:
    """Held to float32: it would otherwise choose bfloat16 where the processor has that."""
    import openvino

    (x,), core = random(_X), openvino.Core()
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_HYPER_THREADING": True,  # Or it may take fewer threads than the other sides.
    }
    compiled = core.compile_model(core.read_model(_exported(x)), "CPU", settings)
    return lambda: [torch.from_numpy(compiled(x.numpy(), share_inputs=True, share_outputs=True)[0])]


ROWS = [
    *(
        Row(
            f"{kind} encoder, training step",
            partial(training_step, kind),
            {ORIGINAL: partial(training_step, kind)},
            3 * (_DENSE + attention),
        )
        for kind, attention in _ATTENTION.items()
    ),
    Row(
        "full encoder",
        partial(encoder, "full"),
        {
            "nn.TransformerEncoder": torch_encoder,
            "onnxruntime": onnx_runtime,
            "OpenVINO": open_vino,
        },
        _DENSE + _ATTENTION["full"],
        every_peer=True,
    ),
]
