"""Writes released_models.pt. Run it with commit 787a706 installed, and never with a later one:

    PYTHONPATH=tests python tests/conformance/make_released_models.py

Each case is a pickled function of no arguments, which holds the saved objects, and its result.
"""

import copy
from functools import partial
from pathlib import Path

import torch
import transformers
from conformance import saved_models as saved

from fast_transformers import builders, classic, events, feature_maps, masking
from fast_transformers._layers.mask_objects import mask_or_unspecified
from fast_transformers.attention import LinearAttention
from fast_transformers.attention_registry import (
    AttentionRegistry,
    RecurrentAttentionRegistry,
    spec,
)
from fast_transformers.distributed import sequence_parallel
from fast_transformers.events import filters
from fast_transformers.integrations.huggingface import use_attention
from fast_transformers.utils import to_recurrent

X, LENGTH, WIDTH = saved.X, saved.LENGTH, saved.WIDTH
OPTIONS = {
    "n_layers": 1,
    "n_heads": 2,
    "query_dimensions": 2,
    "value_dimensions": 2,
    "clusters": 1,
    "feed_forward_dimensions": 4,
    "topk": 3,
    "chunk_size": LENGTH,
    "local_context": 4,
    "length_limit": 2,
    "max_sequence_length": LENGTH,
    "aft_parameterization": 2,
}
MODERN = {"rotary": True, "n_kv_heads": 1, "norm_first": True}
MODERN |= {"normalization": "rms", "activation": "swiglu"}
ENCODER, DECODER = builders.TransformerEncoderBuilder, builders.TransformerDecoderBuilder


def builder(kind=ENCODER, **options):
    return kind.from_dictionary(OPTIONS | options, strict=False)


def build(kind=ENCODER, **options):
    return builder(kind, **options).get().eval()


def resumed(model, kind):
    """More steps, from a state that is saved too."""
    context = (saved.MEMORY, saved.MEMORY_LENGTHS) if "decoder" in kind else ()
    with torch.no_grad():
        _, state = model.prefill(X[:, :3], *context)
        _, state = model(X[:, 3], *context, state=state)
    return partial(saved.run, model, kind, state)


def models():
    for name in AttentionRegistry.keys:
        name = name.replace("conditional-full", "conditional-full:linear")
        yield name, partial(build(attention_type=name), X)
    yield "aft_legacy", partial(build(attention_type="aft-full", aft_legacy=True), X)
    for name in RecurrentAttentionRegistry.keys:
        model = build(builders.RecurrentEncoderBuilder, attention_type=name)
        yield f"recurrent {name}", resumed(model, "recurrent encoder")
    hybrid = ["full", "local", "causal-linear", "retention", "gated-linear", "delta"]
    model = build(attention_type=hybrid, n_layers=6, **MODERN)
    yield "modern", partial(saved.run, model, "causal encoder")
    yield "modern twin", resumed(to_recurrent(model), "recurrent encoder")
    model = build(attention_type="causal-linear")
    yield "twin with its model", partial(saved.after_scaling, model, to_recurrent(model))
    with torch.no_grad():
        twin = to_recurrent(build())
        _, state = twin.prefill(X, length_mask=masking.LengthMask([6, 2]))
    yield "padded prompt", partial(saved.run, twin, "recurrent encoder", state)
    for own, cross in ("full", "full"), ("causal-linear", "linear"):
        types = {"self_attention_type": own, "cross_attention_type": cross}
        model = build(DECODER, **types)
        yield f"{own} decoder", partial(saved.run, model, "decoder")
        yield f"{own} decoder twin", resumed(to_recurrent(model), "recurrent decoder")
        model = build(builders.RecurrentDecoderBuilder, **types)
        yield f"recurrent {own} decoder", resumed(model, "recurrent decoder")
    yield "sequence parallel", partial(saved.on_one_rank, sequence_parallel(build()))


def features():
    q = X.view(2, LENGTH, 2, 2)
    for name in "RandomFourierFeatures", "SmoothedRandomFourierFeatures", "Favor":
        attention = LinearAttention(2, getattr(feature_maps, name).factory(n_dims=8, redraw=3))
        attention(q, q, q)
        yield name, partial(attention, q / 4, q / 4, q)
    for name, factory in {
        "seeded": feature_maps.Favor.factory(seed=1, redraw=2, stabilize=True),
        "generalized": feature_maps.GeneralizedRandomFeatures.factory(deterministic_eval=True),
        "activation": feature_maps.ActivationFunctionFeatureMap.factory(torch.sigmoid),
    }.items():
        attention = LinearAttention(2, factory).eval()
        attention(q, q, q), attention(q, q, q)
        yield name, partial(attention, q, q, q)


def masks():
    causal, model = masking.TriangularCausalMask(LENGTH), build()
    for name, mask in {
        "FullMask": masking.FullMask(torch.rand(LENGTH, LENGTH) < 0.7),
        "all-True FullMask": masking.FullMask(LENGTH),
        "LengthMask": masking.LengthMask(torch.tensor([1, 3, 6, 2, 2, 5])),
        "TriangularCausalMask": causal,
    }.items():
        yield name, partial(model, X, copy.deepcopy(mask))
        assert mask.additive_matrix.shape == mask.bool_matrix.shape
        yield f"used {name}", partial(model, X, mask)
    unspecified = mask_or_unspecified(None, "attn_mask", X, X)
    yield "unspecified mask", partial(build(attention_type="causal-linear"), X, unspecified)


def tools():
    yield "scaled dot product", partial(classic.ScaledDotProductAttention(2.0).eval(), X, X, X)
    yield "multi-head", partial(classic.MultiHeadAttention(2, WIDTH, 2, 3).eval(), X, X, X)
    gate = classic.GlobalGate(WIDTH, attention=LinearAttention(WIDTH))
    yield "global gate", partial(gate.eval(), X, X / 2)

    favor = feature_maps.Favor.factory(seed=0)
    encoder = builder(attention_type=["linear", "local"], n_layers=2, feature_map=favor, **MODERN)
    yield "encoder builder", partial(saved.run_built, encoder, "encoder")
    for kind, cls in {
        "decoder": DECODER,
        "recurrent encoder": builders.RecurrentEncoderBuilder,
        "recurrent decoder": builders.RecurrentDecoderBuilder,
    }.items():
        yield f"{kind} builder", partial(saved.run_built, builder(cls, softmax_temp=0.2), kind)
    yield "specs", partial(spec.Optional(spec.Choice([1, 2]), 2).get, None)
    for name in "Int", "Float", "Bool":
        yield f"{name} spec", partial(getattr(spec, name).get, "1")

    qkv = filters.CallableEventFilter(saved.is_qkv)
    yield "filters", partial((qkv & saved.is_qkv) | qkv, events.QKVEvent(None, X, X, X))
    for name, dispatcher in ("named", "named"), ("own", events.EventDispatcher()):
        yield f"{name} dispatcher", partial(saved.count_events, build(event_dispatcher=dispatcher))


def pretrained():
    sizes = {"hidden_size": 8, "intermediate_size": 4, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=8, num_hidden_layers=1, **sizes)
    for name, options in ("full", {}), ("local", {"local_context": 4}):
        model = use_attention(
            transformers.LlamaModel(copy.deepcopy(config)).eval(), name, **options
        )
        yield f"transformers {name}", partial(saved.hidden_states, model)


if __name__ == "__main__":
    torch.manual_seed(0)
    cases = {}
    for group in models, features, masks, tools, pretrained:
        for name, case in group():
            file = saved.dump(case)
            with torch.no_grad():
                cases[name] = file, saved.load(file)()
    torch.save(cases, Path(__file__).with_name("released_models.pt"))
