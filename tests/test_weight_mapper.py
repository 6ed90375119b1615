import pickle
from fractions import Fraction

import pytest
import torch
from torch import nn

from fast_transformers.builders import TransformerDecoderBuilder, TransformerEncoderBuilder
from fast_transformers.weight_mapper import (
    HugginfaceBertEncoderMapper,
    IdentityRule,
    LongformerMapper,
    NotRule,
    OrRule,
    PytorchMapper,
    RegexRule,
    SimpleMapper,
)

SIZES = {
    "n_layers": 2,
    "n_heads": 2,
    "query_dimensions": 4,
    "value_dimensions": 4,
    "feed_forward_dimensions": 12,
}


def randomized(model):
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5)
    return model.eval()


def test_the_first_matching_rule_wins():
    state = {"a.x": 1, "b.x": 2, "c": 3}
    rules = [OrRule(RegexRule("^a", "first"), RegexRule("^b", "second")), RegexRule("x", "never")]
    assert SimpleMapper(rules).map(state) == {"first.x": 1, "second.x": 2, "c": 3}
    assert SimpleMapper(rules, add_identity=False).map(state) == {"first.x": 1, "second.x": 2}
    assert SimpleMapper([NotRule(rules[0])], add_identity=False).map(state) == {"c": 3}


def test_mappers_leave_rule_lists_alone():
    rules, bert_rules = [IdentityRule()], list(HugginfaceBertEncoderMapper.RULES)
    SimpleMapper(rules), SimpleMapper(), HugginfaceBertEncoderMapper(), LongformerMapper()
    assert len(rules) == 1
    assert bert_rules == HugginfaceBertEncoderMapper.RULES
    assert SimpleMapper(add_identity=False).map({"a": 1}) == {}


def test_torch_encoder_and_decoder_give_the_same_outputs():
    theirs = randomized(nn.Transformer(8, 2, 2, 2, 12, batch_first=True))
    ours = nn.ModuleDict(
        {
            "encoder": TransformerEncoderBuilder.from_kwargs(**SIZES).get(),
            "decoder": TransformerDecoderBuilder.from_kwargs(**SIZES).get(),
        }
    ).eval()
    ours.load_state_dict(PytorchMapper().map(theirs.state_dict()))
    source, target = torch.randn(2, 5, 8), torch.randn(2, 3, 8)
    torch.testing.assert_close(ours.decoder(target, ours.encoder(source)), theirs(source, target))
    alone = PytorchMapper().map(theirs.decoder.state_dict())
    assert alone.keys() == ours.decoder.state_dict().keys()


def test_old_checkpoints_are_renamed():
    state = {"layers.0.self_attn.key_projection.bias": 1, "layers.0.self_attn.x.softmax_temp": 2}
    assert PytorchMapper().map(state) == {"layers.0.attention.key_projection.bias": 1}


def test_bert_encoder_gives_the_same_outputs():
    from transformers.models.bert.modeling_bert import BertConfig, BertEncoder

    config = BertConfig(
        hidden_size=8,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=12,
        layer_norm_eps=1e-5,
        attn_implementation="eager",
    )
    theirs, x = randomized(BertEncoder(config)), torch.randn(2, 5, 8)
    options = {"activation": "gelu", "final_normalization": False, **SIZES}
    ours = TransformerEncoderBuilder.from_kwargs(**options).get().eval()
    ours.load_state_dict(HugginfaceBertEncoderMapper().map(theirs.state_dict()))
    torch.testing.assert_close(ours(x), theirs(x).last_hidden_state)


def test_longformer_drops_global_projections():
    names = "query", "query_global", "key_global", "value_global"
    state = {f"layer.3.attention.self.{name}.bias": name for name in names}
    assert LongformerMapper().map(state) == {"layers.3.attention.query_projection.bias": "query"}


def test_load_file(tmp_path):
    path, state = tmp_path / "model.pt", {"layer.0.output.dense.bias": torch.ones(1)}
    mapped = {"layers.0.linear2.bias": torch.ones(1)}
    torch.save(state, path)
    assert HugginfaceBertEncoderMapper.load_file(path, map_location="cpu") == mapped
    torch.save({"model": state, "epoch": 3}, path)
    assert HugginfaceBertEncoderMapper.load_file(path, "model") == {"model": mapped, "epoch": 3}
    with pytest.raises(KeyError, match="model_root"):
        SimpleMapper.load_file(path, "net")


def test_load_file_unpickles_objects_only_when_told_to(tmp_path):
    path = tmp_path / "model.pt"
    torch.save({"ratio": Fraction(1, 3)}, path)
    with pytest.raises(pickle.UnpicklingError):
        SimpleMapper.load_file(path)
    assert SimpleMapper.load_file(path, weights_only=False) == {"ratio": Fraction(1, 3)}
