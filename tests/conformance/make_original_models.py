"""Writes original_models.pt. Run it with Idiap's library, not this one, on the path:

    make peers && PYTHONPATH=build/peers:tests python tests/conformance/make_original_models.py

That library cannot pickle its builders or its default feature map, which hold lambdas.
"""

from pathlib import Path

import torch
from conformance import saved_models as saved

from fast_transformers import builders, feature_maps
from fast_transformers.attention import AttentionLayer
from fast_transformers.attention.improved_clustered_causal_attention import (  # noqa: F401
    ImprovedClusteredCausalAttention,
)
from fast_transformers.events import EventDispatcher

SIZES = {"n_layers": 1, "n_heads": 2, "query_dimensions": 2, "value_dimensions": 2}
# With one cluster or one chunk, the result does not depend on what is drawn.
OPTIONS = {"clusters": 1, "topk": 3, "chunk_size": saved.LENGTH, "local_context": 4, "bits": 4}
SOFTPLUS = feature_maps.ActivationFunctionFeatureMap.factory(torch.nn.functional.softplus)
RANDOM = ["RandomFourierFeatures", "SmoothedRandomFourierFeatures", "Favor"]


def build(builder=builders.TransformerEncoderBuilder, **options):
    defaults = {**SIZES, "feed_forward_dimensions": 4, "feature_map": SOFTPLUS}
    if builder is builders.TransformerEncoderBuilder:
        defaults |= {**OPTIONS, "length_limit": 2}
    return builder.from_dictionary(defaults | options).get()


def models():
    """Name, model, and how `saved_models.run` calls it."""
    plain = ["full", "linear", "local", "exact-topk", "clustered", "improved-clustered", "reformer"]
    for name in [*plain, "conditional-full:linear"]:
        yield name, build(attention_type=name), "encoder"
    for name in "causal-linear", "causal-improved-clustered", "conditional-full:causal-linear":
        yield name, build(attention_type=name), "causal encoder"
    options = {"activation": "gelu", "softmax_temp": 0.3, "final_normalization": False}
    yield "gelu", build(n_layers=2, **options), "causal encoder"

    for name in *RANDOM, "GeneralizedRandomFeatures":
        for how in {"redraw": 5}, {"deterministic_eval": True}:
            factory = getattr(feature_maps, name).factory(n_dims=8, **how)
            model = build(attention_type="causal-linear", feature_map=factory)
            saved.run(model, "causal encoder")
            yield f"{name} {next(iter(how))}", model, "causal encoder"

    for name, cross in ("full", "full"), ("causal-linear", "linear"):
        types = {"self_attention_type": name, "cross_attention_type": cross}
        yield f"{name} decoder", build(builders.TransformerDecoderBuilder, **types), "decoder"
        model = build(builders.RecurrentDecoderBuilder, **types)
        yield f"recurrent {name} decoder", model, "recurrent decoder"
        model = build(builders.RecurrentEncoderBuilder, attention_type=name)
        yield f"recurrent {name}", model, "recurrent encoder"

    model = build()
    model.layers[0].attention = AttentionLayer(saved.HalvedAttention(0.5), saved.WIDTH, 2)
    yield "subclass of an attention", model, "encoder"
    model = build()
    model.layers[0] = saved.ScaledLayer(model.layers[0].attention, saved.WIDTH, 4)
    yield "subclass of a layer", model, "encoder"
    model = build(attention_type="linear", feature_map=saved.SquaredFeatures.factory(redraw=5))
    saved.run(model, "encoder")
    yield "subclass of a feature map", model, "encoder"

    dispatcher = EventDispatcher()
    dispatcher.listen(saved.is_qkv, saved.remember)
    yield "listener", build(event_dispatcher=dispatcher), "encoder"
    for size in 3, 4:
        model = build(attention_type="local", local_context=size, n_layers=2)
        yield f"padded local {size}", model, "padded encoder"


if __name__ == "__main__":
    torch.manual_seed(0)
    cases = {}
    for name, model, kind in models():
        cases[name] = saved.dump(model.eval()), kind, saved.run(model, kind).detach()
    torch.save(cases, Path(__file__).with_name("original_models.pt"))
