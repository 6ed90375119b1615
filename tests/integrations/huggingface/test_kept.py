"""`use_attention` leaves no layer out in silence, and block-sparse keeps to the model's masks."""

import copy

import pytest
import torch
import transformers
from integrations.huggingface.tiny import assert_close, batch, build, generate, switched
from torch import nn

from fast_transformers.integrations.huggingface import use_attention

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
SIZES |= {"num_hidden_layers": 1, "initializer_range": 0.3}
BLOCKS = {"block_size": 2, "n_blocks": 4}


def git():
    config = transformers.GitConfig(vision_config=SIZES | {"image_size": 32}, **SIZES)
    return transformers.GitModel(config)


def long_t5():
    config = transformers.LongT5Config(vocab_size=9, d_model=8, d_kv=4, d_ff=8, num_layers=1)
    return transformers.LongT5Model(config)


class Mixing(nn.Module):
    def forward(self, x):
        return nn.functional.scaled_dot_product_attention(x, x, x)


def bert_with(change):
    model = build("bert")
    change(model.bert.encoder.layer[1].attention)
    return model


def overridden(block):
    class Own(type(block.self)):
        def forward(self, x, **_):
            return (x @ x.mT).softmax(-1) @ x, None

    block.self.__class__ = Own


BYPASSING = {
    "GitSelfAttention": git,
    "LongT5LocalAttention": long_t5,
    "Mixing": lambda: bert_with(lambda x: setattr(x, "self", Mixing())),
    "MultiheadAttention": lambda: bert_with(lambda x: setattr(x, "a", nn.MultiheadAttention(4, 1))),
    "Own": lambda: bert_with(overridden),
    "BertSelfAttention": lambda: bert_with(
        lambda x: setattr(x.self, "config", copy.copy(x.self.config))
    ),
}


@pytest.mark.parametrize("layer", BYPASSING)
def test_layers_that_bypass_the_interface_are_named(layer):
    model = BYPASSING[layer]()
    before = model.config
    for name, options in ("local", {"local_context": 4}), ("full", {"softcap": 1.0}):
        with pytest.raises(ValueError, match=rf"\({layer}\).*allow_partial"):
            use_attention(model, name, **options)
    assert model.config is before and before._attn_implementation != "fast_transformers"
    with pytest.warns(UserWarning, match=layer):
        use_attention(copy.deepcopy(model), "full")
    use_attention(model, "local", local_context=4, allow_partial=True)
    assert model.config._attn_implementation == "fast_transformers"


def test_a_head_that_pools_only_warns():
    config = transformers.SiglipVisionConfig(image_size=32, **SIZES)
    with pytest.warns(UserWarning, match=r"head\.attention"):
        use_attention(transformers.SiglipVisionModel(config), "linear")


@pytest.mark.filterwarnings("error:.*cannot be switched")
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_next", "kimi_linear", "jamba", "t5", "gpt2"])
def test_routers_and_recurrent_layers_are_no_such_layers(family):
    model = use_attention(build(family), "block-sparse")
    assert model.config._attn_implementation == "fast_transformers"


@pytest.mark.parametrize("padding", ["left", "right"])
@torch.no_grad()
def test_padding_in_a_mask_of_the_models_own_has_no_say(padding, backend):
    model = transformers.LayoutLMModel(transformers.LayoutLMConfig(vocab_size=50, **SIZES)).eval()
    use_attention(model, "block-sparse", **BLOCKS)
    real = torch.arange(40)[None] < 25
    real, tokens = real.flip(1) if padding == "left" else real, torch.randint(1, 50, (1, 40))
    assert_close(*(model(x, attention_mask=real.long())[0][real] for x in (tokens, tokens * real)))


@pytest.mark.parametrize("family", ["llama", "bert"])
@pytest.mark.parametrize("rows", [1, 2])
@torch.no_grad()
def test_documents_in_a_4d_mask_choose_alone(family, rows):
    model, places = switched(build(family), "block-sparse", **BLOCKS), torch.arange(40)
    tokens, same = torch.randint(1, 50, (rows, 40)), (places < 19) == (places < 19)[:, None]
    mask = (same.tril() if family == "llama" else same).expand(rows, 1, 40, 40)
    found = model(tokens, attention_mask=mask).logits
    assert_close(found[:, :19], model(tokens[:, :19]).logits)


@torch.no_grad()
def test_a_sliding_layer_keeps_its_window_in_a_cache_and_in_a_4d_mask():
    theirs, inputs = build("mistral", sliding_window=12), batch("left", 20)
    ours = switched(theirs, "block-sparse", **BLOCKS)
    assert_close(generate(ours, inputs), generate(theirs, inputs))
    band = torch.ones(2, 1, 20, 20, dtype=torch.bool).tril().triu(-11)
    assert_close(*(x(inputs["input_ids"], attention_mask=band).logits for x in (ours, theirs)))


@pytest.mark.parametrize("name", ["causal-linear", "retention", "linear", "aft-simple"])
@torch.no_grad()
def test_a_window_that_a_type_cannot_apply_is_named(name):
    model, tokens = switched(build("mistral", sliding_window=4), name), torch.randint(1, 50, (2, 9))
    with pytest.raises(ValueError, match=r"sliding window of 4 tokens, .*local"):
        model(tokens)
    band = torch.ones(2, 1, 9, 9, dtype=torch.bool).tril().triu(-3)
    with pytest.raises(ValueError, match="window"):
        model(tokens, attention_mask=band)
