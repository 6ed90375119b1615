"""A quantised layer takes what torch does to any module."""

import copy
from itertools import count

import pytest
import torch
from int8_helpers import error, in_int8, network
from integrations.huggingface.tiny import batch, build
from safetensors.torch import load_model, save_model
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from fast_transformers import quantize
from fast_transformers._layers import quantized_weight, quantizing
from fast_transformers._layers.quantized import Quantized
from fast_transformers._layers.quantized_weight import Int8Weight


def tied():
    model = nn.Sequential(nn.Embedding(80, 64), nn.Linear(64, 64), nn.Linear(64, 80)).eval()
    model[2].weight = model[0].weight
    return model


TOKENS = torch.arange(12).view(2, 6)


@pytest.fixture
def no_floats(monkeypatch):
    monkeypatch.delattr(quantized_weight, "unpack")


def test_it_is_a_linear_with_a_frozen_parameter():
    model = in_int8(copy.deepcopy(floats := tied()))
    assert isinstance(model[0], nn.Embedding) and isinstance(model[1], nn.Linear)
    for (name, x), (theirs, y) in zip(
        *(z.named_parameters() for z in (model, floats)), strict=True
    ):
        assert (name, x.shape, x.dtype, x.requires_grad) == (theirs, y.shape, y.dtype, x.dim() == 1)
    weight = model[1].weight
    assert type(weight.dequantize()) is torch.Tensor and weight.nbytes < floats[1].weight.nbytes / 2
    assert 0 < error(weight.dequantize(), floats[1].weight) < 0.02
    assert_close(weight[3:5] * 2, weight.dequantize()[3:5] * 2)
    assert_close(torch.cat([weight, weight.T]).sum(), 2 * weight.dequantize().sum())


PRODUCTS = {
    "linear": lambda x, w: functional.linear(x, w),
    "keywords": lambda x, w: functional.linear(input=x, weight=w.detach(), bias=None),
    "cast": lambda x, w: functional.linear(x, w.to(x.dtype).contiguous()),
    "T": lambda x, w: x @ w.T,
    "t": lambda x, w: torch.matmul(x, w.data.t()),
    "transpose": lambda x, w: x.matmul(w.transpose(0, 1)),
}


@pytest.mark.parametrize("product", PRODUCTS)
def test_a_product_with_the_weight_is_in_int8(product, no_floats):
    model, x = in_int8(tied()), torch.randn(3, 64, requires_grad=True)
    found, expected = PRODUCTS[product](x, model[0].weight) + model[2].bias, model[2](x)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (found, expected)))
    assert torch.equal(functional.embedding(TOKENS, model[2].weight), model[0](TOKENS))


CASTS = {
    "to": (lambda m: m.to(torch.bfloat16), torch.bfloat16),
    "like": (lambda m: m.to(torch.empty(0).half()), torch.float16),
    "both": (lambda m: m.to("cpu", torch.float64, non_blocking=True), torch.float64),
    "type": (lambda m: m.type(torch.bfloat16), torch.bfloat16),
    "type by name": (lambda m: m.type("torch.HalfTensor"), torch.float16),
    "there and back": (lambda m: m.double().float().cpu(), torch.float32),
    "channels_last": (lambda m: m.to(memory_format=torch.channels_last), torch.float32),
    "share_memory": (lambda m: m.share_memory(), torch.float32),
}


@pytest.mark.parametrize("cast", CASTS)
@torch.no_grad()
def test_casts_keep_the_bytes_and_the_ties(cast, no_floats):
    model, (convert, dtype) = in_int8(tied()), CASTS[cast]
    expected, stored = model(TOKENS), model.state_dict()["0.weight"].clone()
    found = convert(model)(TOKENS)
    assert found.dtype is model[1].weight.dtype is dtype and error(found, expected) < 0.03
    assert model[0].weight is model[2].weight
    assert torch.equal(model.state_dict()["2.weight"], stored)
    assert model[1].weight.is_shared() == (cast == "share_memory")


def test_a_cast_of_the_weight_alone_is_a_copy():
    weight = in_int8(tied())[1].weight
    before, other = weight.dequantize(), weight.double()
    other += 1
    assert torch.equal(weight, before) and error(other, before + 1) < 0.01


@pytest.mark.parametrize("way", ["assign", "to_empty", "moved"])
@torch.no_grad()
def test_a_skeleton_on_the_meta_device_takes_a_state_dict(way):
    model = in_int8(tied())
    with torch.device("meta"):
        skeleton = tied()
    skeleton = copy.deepcopy(model).to("meta") if way == "moved" else in_int8(skeleton)
    assert skeleton[1](torch.empty(3, 64, device="meta")).shape == (3, 64)
    if way != "assign":
        skeleton.to_empty(device="cpu")
    skeleton.load_state_dict(model.state_dict(), assign=way == "assign")
    assert torch.equal(skeleton(TOKENS), model(TOKENS))


@torch.no_grad()
def test_tied_weights_go_through_safetensors(tmp_path):
    model, other = in_int8(tied()), in_int8(tied())
    save_model(model, tmp_path / "file")
    load_model(other, tmp_path / "file")
    assert torch.equal(other(TOKENS), model(TOKENS))
    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.weight"):
        in_int8(network()).load_state_dict(model.state_dict(), strict=False)


@torch.no_grad()
def test_tying_again_and_tying_a_float_layer(no_floats):
    model, inputs = in_int8(build("llama", tie_word_embeddings=True)), batch()
    expected = model(**inputs).logits
    model.tie_weights()
    assert torch.equal(model(**inputs).logits, expected)
    model.lm_head = nn.Linear(32, 50, bias=False)
    model.tie_weights()
    assert torch.equal(model(**inputs).logits, expected)


def test_it_is_made_and_used_in_inference_mode_and_outside():
    with torch.inference_mode():
        model = in_int8(tied())
        expected = model(TOKENS)
        twin = copy.deepcopy(model).bfloat16()
    assert error(twin(TOKENS).detach(), expected) < 0.03
    twin[1].weight.add_(1)


@pytest.mark.parametrize("interrupted", range(1, 4))
def test_an_interrupted_quantize_leaves_each_layer_whole(interrupted):
    calls = count(1)

    def hold(*arguments):
        if next(calls) == interrupted:
            raise KeyboardInterrupt
        theirs(*arguments)

    model, theirs = tied(), quantizing.hold
    expected = model(TOKENS)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(quantizing, "hold", hold)
        quantize(model)
    assert all(isinstance(x, Quantized) == isinstance(x.weight, Int8Weight) for x in model)
    assert model[0].weight is model[2].weight and error(model(TOKENS), expected) < 0.03
    quantize(model)
    assert all(isinstance(x, Quantized) for x in model)


@torch.no_grad()
def test_compiled_and_exported_it_stays_in_int8():
    model = in_int8(tied())
    expected = model(TOKENS)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    program = torch.export.export(model, (TOKENS,))
    assert "int8_linear" in str(program.graph)
    for twin in compiled, program.module():
        assert_close(twin(TOKENS), expected)
    assert model.bfloat16()(TOKENS).dtype is torch.bfloat16


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_gets_the_floats_that_it_stands_for(tmp_path, dynamo):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, file = in_int8(tied()), str(tmp_path / "model.onnx")
    torch.onnx.export(model, (TOKENS,), file, input_names=["x"], dynamo=dynamo)
    other = 79 - TOKENS
    (found,) = onnxruntime.InferenceSession(file).run(None, {"x": other.numpy()})
    assert error(torch.from_numpy(found), model(other)) < 0.02


@pytest.mark.parametrize("sizes", [(120, 64), (100, 60)])
def test_sizes_that_pack_to_the_same_shape_are_told_apart(sizes):
    with pytest.raises(RuntimeError, match=r"size mismatch.*int8 weight is \(64, 100\)"):
        in_int8(nn.Linear(*sizes)).load_state_dict(in_int8(nn.Linear(100, 64)).state_dict())


def test_its_floats_in_numpy_cannot_be_written():
    weight = in_int8(nn.Linear(64, 64)).weight
    for array in weight.detach().numpy(), weight[0].numpy(), weight.__array__():
        with pytest.raises(ValueError, match="read-only"):
            array.fill(0)


@pytest.mark.parametrize("factor", [4, 0.3, -2, torch.linspace(1, 2, 64)])
def test_a_whole_weight_is_multiplied_and_divided(factor):
    layer, x = in_int8(nn.Linear(64, 64, bias=False)), torch.randn(3, 64)
    floats, limit = layer.weight.dequantize(), 1e-6 if isinstance(factor, float) else 0.02
    layer.weight *= factor
    assert error(layer.weight, floats * factor) < limit
    assert error(layer(x), x @ (floats * factor).T) < 0.03
    assert error(layer.weight.div_(factor), floats) < limit


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*deprecated")
def test_a_trace_is_saved_and_a_script_is_refused(tmp_path):
    model = in_int8(tied())
    model[1].register_forward_hook(lambda *call: 2 * call[2])
    model[2] = nn.Linear(64, 80)
    model[2].weight = model[0].weight  # A float layer with an int8 weight.
    torch.jit.save(torch.jit.trace(model, TOKENS), tmp_path / "traced")
    assert torch.equal(torch.jit.load(tmp_path / "traced")(TOKENS + 1), model(TOKENS + 1))
    with pytest.raises(RuntimeError, match=r"torch\.jit\.trace.*int8"):
        torch.jit.script(model)


def test_a_skeleton_takes_the_dtype_of_its_state():
    model = in_int8(tied().bfloat16())
    with torch.device("meta"):
        skeleton = in_int8(tied())
    skeleton.load_state_dict(model.state_dict(), assign=True)
    assert_close(skeleton(TOKENS), model(TOKENS), rtol=0, atol=0)


def test_the_dtype_does_not_change_which_layers_are_chosen():
    quantize(layer := copy.deepcopy(floats := nn.Linear(24, 128).bfloat16()))
    layer.load_state_dict(in_int8(nn.Linear(24, 128)).bfloat16().state_dict())
    layer.load_state_dict(floats.state_dict())  # Format 3 left such a layer in floats.
    assert isinstance(layer, Quantized) and error(layer.weight, floats.weight) < 0.02


def test_an_exact_name_wins_over_a_pattern():
    model = nn.ModuleDict({"a[0]": nn.Linear(64, 64), "a0": nn.Linear(64, 64)})
    quantize(model, exclude=["a[0]"])
    assert [isinstance(x, Quantized) for x in model.values()] == [False, True]
