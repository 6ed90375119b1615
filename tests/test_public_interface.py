"""The public names, their signatures and the state_dict keys are exactly those that are listed.

`conformance/public_interface.txt` lists every module, the names that it exports and, where a name
first appears, its signature and members. To change the interface, change that file too.
"""

import ast
import importlib
import inspect
import re
from pathlib import Path

import pytest

import fast_transformers
from fast_transformers import builders, classic
from fast_transformers.attention_registry import (
    AttentionRegistry,
    RecurrentAttentionRegistry,
    RecurrentCrossAttentionRegistry,
)
from fast_transformers.feature_maps import Favor

PACKAGE = Path(fast_transformers.__file__).parent
LISTING = Path(__file__).parent / "conformance" / "public_interface.txt"
# Their one public name is exported by the package itself; the command is run, not imported.
# Plainly named, so that other folders may import them, but not in the API reference.
INTERNAL = re.compile(
    r"\._|\.(backends|cli|functional\.\w+|attention\.(base|context|stepping)|derive|routes)\b"
    r"|\.recurrent\.(calling|cohorts|states|steps|stored|twin)$|\.huggingface\."
)


def public_modules():
    for file in PACKAGE.rglob("*.py"):
        parts = file.relative_to(PACKAGE.parent).with_suffix("").parts
        parts = parts[:-1] if parts[-1] == "__init__" else parts
        if not INTERNAL.search(".".join(parts)):
            yield ".".join(parts)


def exports(module):
    """`__all__`, or without one, what the module itself defines."""
    if hasattr(module, "__all__"):
        return sorted(module.__all__)
    names = set()
    for node in ast.parse(Path(module.__file__).read_text(encoding="utf-8")).body:
        targets = getattr(node, "targets", [getattr(node, "target", node)])
        names |= {getattr(target, "name", getattr(target, "id", "_")) for target in targets}
    return sorted(name for name in names if not name.startswith("_"))


def signature(function):
    """Names, kinds and defaults, without annotations."""
    parameters = [
        one.replace(annotation=one.empty)
        for one in inspect.signature(function).parameters.values()
        if one.name != "self"
    ]
    text = str(inspect.Signature(parameters))
    for default in (one.default for one in parameters if inspect.isroutine(one.default)):
        text = text.replace(repr(default), default.__name__)  # Its repr holds an address.
    return text


def is_ours(thing):
    return str(getattr(thing, "__module__", None)).startswith("fast_transformers")


def describe_class(cls, public):
    """The constructor and public bases, then the members that no such base lists already."""
    listed = [base for base in cls.__mro__[1:] if base in public]
    bases = [base.__name__ for base in listed if not any(base in x.__mro__[1:] for x in listed)]
    constructor = signature(cls.__init__) if is_ours(cls.__init__) else ""
    yield f"  {cls.__name__}{constructor}" + (f" is a {', '.join(bases)}" if bases else "")
    names = {name for base in cls.__mro__ if is_ours(base) for name in vars(base)}
    for name in sorted(names):
        if name.startswith("_") and not name.startswith("_get_"):  # The builders' hooks.
            continue
        line = describe_member(cls, name)
        if not any(hasattr(base, name) and describe_member(base, name) == line for base in listed):
            yield line


def describe_member(cls, name):
    member = getattr(cls, name)
    is_method = inspect.isfunction(member) or inspect.ismethod(member)
    return f"    .{name}{signature(member) if is_method else ''}"


def interface():
    modules = [importlib.import_module(name) for name in sorted(public_modules())]
    things = [getattr(module, name) for module in modules for name in exports(module)]
    classes, homes = {thing for thing in things if inspect.isclass(thing)}, {}
    for module in modules:
        yield module.__name__
        for name in exports(module):
            thing = getattr(module, name)
            home = homes.setdefault(id(thing), f"{module.__name__}.{name}")
            if home != f"{module.__name__}.{name}":
                yield f"  {name} = {home.removeprefix('fast_transformers.')}"
            elif inspect.isclass(thing):
                yield from describe_class(thing, classes)
            elif inspect.ismethod(thing):
                yield f"  {name} = {thing.__self__.__name__}.{thing.__name__}"
            else:
                yield f"  {name}{signature(thing) if inspect.isfunction(thing) else ''}"


def test_names_and_signatures_are_those_listed():
    assert "\n".join(interface()) + "\n" == LISTING.read_text(encoding="utf-8")


SOFTMAX = ["softmax_temp", "attention_dropout"]
EXACT = [*SOFTMAX, "softcap", "sinks", "alibi", "n_heads"]
SIZES = ["model_dimensions", "n_heads", "query_dimensions", "value_dimensions", "n_kv_heads"]
PAPERS = {
    name: [*SIZES, "n_value_heads", "conv_size", "bias", "norm_eps"]
    for name in ("gated-deltanet", "kda", "gla", "mamba2")
}
CLUSTERS = ["clusters", "iterations", "bits", "hash_bias"]
FEATURES = ["query_dimensions", "feature_map"]
OPTIONS = {
    "full": EXACT,
    "linear": FEATURES,
    "causal-linear": FEATURES,
    "local": ["local_context", "global_tokens", *EXACT],
    "block-sparse": ["block_size", "n_blocks", *EXACT],
    "exact-topk": ["topk", *SOFTMAX],
    "clustered": [*CLUSTERS, *SOFTMAX],
    "improved-clustered": [*CLUSTERS, "topk", *SOFTMAX],
    "causal-improved-clustered": [*CLUSTERS, "topk", *SOFTMAX],
    "reformer": ["chunk_size", "bits", "rounds", "masked", *SOFTMAX],
    "conditional-full": ["length_limit", *EXACT],
    "aft-full": ["max_sequence_length", "aft_parameterization", "aft_legacy"],
    "aft-simple": ["aft_legacy"],
    "retention": [],
    "gated-linear": ["model_dimensions", "n_heads", "query_dimensions", "n_kv_heads"],
    "delta": ["model_dimensions", "n_heads", "n_kv_heads"],
}
RECURRENT = ["full", "linear", "causal-linear", "local", "retention", "gated-linear", "delta"]
RECURRENT += ["block-sparse"]


@pytest.mark.parametrize(
    ("registry", "names"),
    [
        (AttentionRegistry, OPTIONS | PAPERS),
        (RecurrentAttentionRegistry, [*RECURRENT, *PAPERS]),
        (RecurrentCrossAttentionRegistry, ["full", "linear"]),
    ],
)
def test_registered_types_and_their_options(registry, names):
    found = {name: set(registry[name][1]) for name in registry.keys}
    assert found == {name: {*(OPTIONS | PAPERS)[name], "event_dispatcher"} for name in names}


def affine(*modules):
    return [f"{module}.{kind}" for module in modules for kind in ("weight", "bias")]


def under(prefix, keys):
    return [f"{prefix}.{key}" for key in keys]


INNER_KEYS = {
    "linear": ["feature_map.omega"],
    "causal-linear": ["feature_map.omega"],
    "conditional-full:linear": ["other_attention.feature_map.omega"],
    "aft-full": ["u", "v", "paper_formula"],
    "aft-simple": ["paper_formula"],
    "gated-linear": ["gate_down.weight", *affine("gate_up")],
    "delta": affine("beta_projection", "decay_projection"),
}
SMALL = {"n_layers": 2, "n_heads": 1, "clusters": 2, "local_context": 2, "feature_map": Favor}


def attention_keys(child, name):
    projections = affine(*(f"{role}_projection" for role in ("query", "key", "value", "out")))
    return under(child, [*under("inner_attention", INNER_KEYS.get(name, [])), *projections])


def stack_keys(layer):
    return [*under("layers.0", layer), *under("layers.1", layer), *affine("norm")]


@pytest.mark.parametrize(
    ("builder", "name"),
    [(builders.TransformerEncoderBuilder, name) for name in OPTIONS]
    + [(builders.RecurrentEncoderBuilder, name) for name in RECURRENT],
)
def test_state_dict_of_an_encoder(builder, name):
    name = "conditional-full:linear" if name == "conditional-full" else name
    model = builder.from_kwargs(attention_type=name, strict=False, **SMALL).get()
    layer = attention_keys("attention", name) + affine("linear1", "linear2", "norm1", "norm2")
    assert list(model.state_dict()) == stack_keys(layer)


@pytest.mark.parametrize(
    "builder", [builders.TransformerDecoderBuilder, builders.RecurrentDecoderBuilder]
)
@pytest.mark.parametrize(("own", "cross"), [("full", "linear"), ("causal-linear", "full")])
def test_state_dict_of_a_decoder(builder, own, cross):
    types = {"self_attention_type": own, "cross_attention_type": cross}
    model = builder.from_kwargs(**types, strict=False, **SMALL).get()
    layer = attention_keys("self_attention", own) + attention_keys("cross_attention", cross)
    layer += affine("linear1", "linear2", "norm1", "norm2", "norm3")
    assert list(model.state_dict()) == stack_keys(layer)


def test_the_default_feature_map_stores_nothing():
    attention = builders.AttentionBuilder.from_kwargs(query_dimensions=4).get("linear")
    assert not attention.state_dict()


def test_state_dicts_of_the_classic_modules():
    heads = affine("w_qs", "w_ks", "w_vs", "layer_norm", "fc")
    assert list(classic.ScaledDotProductAttention(1.0).state_dict()) == []
    assert list(classic.MultiHeadAttention(2, 4, 3, 5).state_dict()) == heads
    gate = under("self_attention", heads) + affine("G2Gupdategate")
    assert list(classic.GlobalGate(4).state_dict()) == gate
