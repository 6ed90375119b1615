"""Adapters and float heads train on a body in int8."""

import copy

import pytest
import torch
import transformers
from int8_helpers import error, in_int8, int8_layers
from integrations.huggingface.tiny import build
from torch import nn

from fast_transformers import quantize

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:.*pin_memory")

TOKENS = torch.arange(1, 41).view(2, 20)
SMALL = {"hidden_size": 64, "initializer_range": 0.05}


def adapted(model, **options):
    torch.manual_seed(1)
    options = {"r": 32, "target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(**options)).eval()


def gradients(model):
    model(input_ids=TOKENS, labels=TOKENS).loss.backward()
    return torch.cat([x.grad.flatten() for x in model.parameters() if x.requires_grad])


@torch.no_grad()
def logits(model):
    return model(input_ids=TOKENS).logits


ORDERS = {"adapter first": lambda *x, **y: in_int8(adapted(*x, **y))}
ORDERS["int8 first"] = lambda model, **options: adapted(in_int8(model), **options)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_adapter_gets_the_gradients_of_floats_and_merges(family, order, tmp_path):
    floats = build(family, **SMALL)
    model, floats = ORDERS[order](copy.deepcopy(floats)), adapted(floats)
    assert 0.99 < torch.cosine_similarity(gradients(model), gradients(floats), 0) < 1
    expected, layers = logits(model), int8_layers(model)
    merged = model.merge_and_unload()
    assert error(logits(merged), expected) < 0.05 and len(int8_layers(merged)) == len(layers)
    merged.save_pretrained(tmp_path)
    assert torch.equal(logits(type(merged).from_pretrained(tmp_path)), logits(merged))


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("options", [{"use_dora": True}, {"target_modules": ["embed_tokens"]}])
@pytest.mark.filterwarnings("ignore:.*embedding")
def test_other_adapters_merge_and_unmerge(options, safe_merge):
    base = in_int8(build("llama", vocab_size=1024, **SMALL))
    plain, model = logits(base), adapted(base, **options)
    expected = logits(model)
    model.merge_adapter(safe_merge=safe_merge)
    assert error(logits(model), expected) < 0.05 < error(plain, expected)
    with model.disable_adapter():
        assert error(logits(model), plain) < (0.05 if "use_dora" in options else 0.3)


def test_adapters_are_saved_loaded_and_switched(tmp_path):
    floats = build("llama", **SMALL)
    in_int8(copy.deepcopy(floats)).save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    plain, expected = logits(base), {}
    for name, rank in ("a", 32), ("b", 8):
        model = in_int8(adapted(copy.deepcopy(floats), r=rank))
        model.peft_config["default"].base_model_name_or_path = str(tmp_path / "base")
        model.save_pretrained(tmp_path / name)
        expected[name] = logits(model)
    model = peft.PeftModel.from_pretrained(base, tmp_path / "a", "a")
    model.load_adapter(tmp_path / "b", "b")
    for name in "b", "a":
        model.set_adapter(name)
        assert torch.equal(logits(model), expected[name])
    with model.disable_adapter():
        assert error(logits(model), plain) < 0.02 < error(plain, expected["a"])
    for kind in transformers.AutoModelForCausalLM, peft.AutoPeftModelForCausalLM:
        loaded = kind.from_pretrained(tmp_path / "a")
        assert torch.equal(logits(loaded), expected["a"]) and int8_layers(loaded)
    assert (
        error(logits(peft.PeftModel.from_pretrained(floats, tmp_path / "a")), expected["a"]) < 0.05
    )


@pytest.mark.filterwarnings("ignore:.*embedding")
@pytest.mark.parametrize("order", ORDERS)
def test_an_adapter_of_the_head_fits_a_base_of_either_kind(order, tmp_path):
    floats = build("llama", vocab_size=1024, **SMALL)
    model = ORDERS[order](copy.deepcopy(floats), target_modules=["lm_head", "embed_tokens"])
    model.save_pretrained(tmp_path)
    found = [
        logits(peft.PeftModel.from_pretrained(base, tmp_path))
        for base in (in_int8(copy.deepcopy(floats)), floats)
    ]
    assert torch.equal(found[0], logits(model)) and error(found[1], found[0]) < 0.05


def test_what_peft_trains_stays_in_floats():
    prompt = peft.PromptEncoderConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=4, encoder_hidden_size=64
    )
    for model in (
        adapted(build("llama", **SMALL), modules_to_save=["lm_head"]),
        peft.get_peft_model(build("llama", **SMALL), prompt),
    ):
        trained = [x for x in model.parameters() if x.requires_grad]
        assert "it belongs to an adapter" in str(quantize(model))
        assert [id(x) for x in model.parameters() if x.requires_grad] == list(map(id, trained))
        assert gradients(model).any()


def test_peft_trains_a_float_copy_of_an_int8_classifier(tmp_path):
    config = build("bert", num_labels=30, **SMALL).config
    base = in_int8(transformers.BertForSequenceClassification(config))
    model = adapted(copy.deepcopy(base), task_type="SEQ_CLS", r=8)
    assert "classifier" in int8_layers(base)
    model(input_ids=TOKENS, labels=torch.tensor([0, 29])).loss.backward()
    weight = model.classifier.modules_to_save["default"].weight
    assert torch.equal(weight, base.classifier.weight) and weight.grad.any()
    weight.data -= weight.grad
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(base, tmp_path)
    assert torch.equal(logits(loaded), logits(model))
    loaded.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert error(logits(type(base).from_pretrained(tmp_path / "merged")), logits(model)) < 0.05


def test_an_adapter_takes_the_int8_matrices_of_an_earlier_state_dict():
    model = in_int8(adapted(build("llama", **SMALL)))
    name = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.default"
    stored = in_int8(nn.Linear(64, 32, bias=False))
    model.load_state_dict(model.state_dict() | {f"{name}.weight": stored.state_dict()["weight"]})
    assert torch.equal(model.get_submodule(name).weight, stored.weight.dequantize())


def trainer(model, folder, labels, **options):
    arguments = transformers.TrainingArguments(
        folder, max_steps=6, learning_rate=0.02, save_steps=3, use_cpu=True, **options
    )
    data = [{"input_ids": x, "labels": y} for x, y in zip(TOKENS, labels, strict=True)]
    return transformers.Trainer(model, arguments, train_dataset=data)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_trainer_trains_an_adapter(tmp_path, checkpointing):
    in_int8(build("llama", **SMALL)).save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model = adapted(base, init_lora_weights=True, task_type="CAUSAL_LM")
    before = model(input_ids=TOKENS, labels=TOKENS).loss
    trainer(model, tmp_path, TOKENS, gradient_checkpointing=checkpointing).train()
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "checkpoint-6")
    assert loaded(input_ids=TOKENS, labels=TOKENS).loss < 0.8 * before and int8_layers(loaded)


def test_trainer_trains_a_float_head_and_resumes(tmp_path):
    in_int8(build("bert", **SMALL).bert).save_pretrained(tmp_path / "body")
    kind, labels = transformers.BertForSequenceClassification, torch.tensor([0, 1])
    model, resumed = (kind.from_pretrained(tmp_path / "body") for _ in range(2))
    for x in model, resumed:
        x.bert.requires_grad_(False)
    resumed.load_state_dict(model.state_dict())
    before = model(TOKENS, labels=labels).loss
    trainer(model, tmp_path, labels).train()
    loaded = kind.from_pretrained(tmp_path / "checkpoint-6")
    assert loaded(TOKENS, labels=labels).loss < 0.9 * before and int8_layers(loaded)
    trainer(resumed, tmp_path, labels).train(str(tmp_path / "checkpoint-3"))
    assert error(logits(resumed.eval()), logits(loaded)) < 1e-4


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("resized", [False, True])
def test_an_adapter_has_the_rounded_embeddings_only_if_they_were_resized(tmp_path, resized):
    (source := build("llama", vocab_size=1024, **SMALL)).save_pretrained(tmp_path / "base")
    base, floats = (type(source).from_pretrained(tmp_path / "base") for _ in range(2))
    for x in (base, floats) if resized else ():
        x.resize_token_embeddings(1030, mean_resizing=False)
    model = adapted(in_int8(base), target_modules=["embed_tokens", "lm_head"], r=2)
    model.save_pretrained(tmp_path / "adapter")
    found = peft.PeftModel.from_pretrained(floats, tmp_path / "adapter").unload().lm_head.weight
    assert torch.equal(found, (base if resized else source).lm_head.weight)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_transformers_loads_an_adapter_that_has_the_floats_of_the_head(tmp_path):
    base = in_int8(copy.deepcopy(floats := build("llama", **SMALL)))
    (model := adapted(floats, target_modules=["q_proj", "lm_head"])).save_pretrained(tmp_path)
    base.load_adapter(str(tmp_path))
    assert "lm_head.base_layer" in int8_layers(base) and error(logits(base), logits(model)) < 0.05


def test_dora_trains_on_a_conv1d():
    int8 = in_int8(copy.deepcopy(floats := build("gpt2")))
    found, expected = (gradients(adapted(x, use_dora=True, r=4)) for x in (int8, floats))
    assert torch.cosine_similarity(found, expected, 0) > 0.99
