import pytest

from fast_transformers.attention_registry import (
    Bool,
    Callable,
    Choice,
    EventDispatcherInstance,
    Float,
    Int,
    Optional,
    Spec,
)
from fast_transformers.attention_registry.registry import Registry
from fast_transformers.builders import AttentionBuilder


@pytest.mark.parametrize(
    ("spec", "converted", "refused"),
    [
        (Int, {"3": 3, 2.0: 2}, [2.9, None, "many", float("inf")]),
        (Float, {"0.5": 0.5, 1: 1.0}, [None, "half"]),
        (Bool, {"False": False, "true": True, 0: False, 1: True}, ["perhaps"]),
        (Callable, {len: len}, [3, None]),
        (EventDispatcherInstance, {"name": "name"}, [3]),
        (Choice(["a", "b"]), {"a": "a"}, ["c", None]),
        (Optional(Int, 7), {None: 7, "1": 1}, [0.5]),
    ],
)
def test_specs(spec, converted, refused):
    for value, expected in converted.items():
        assert spec.check(value) is True
        assert spec.get(value) == expected and type(spec.get(value)) is type(expected)
    for value in refused:
        assert spec.check(value) is False
        with pytest.raises(ValueError):
            spec.get(value)


def test_equality_of_specs():
    assert Spec(int) != Spec(int)
    assert Optional(Int, 1) == Optional(Int, 1) != Optional(Int, 2) != Optional(Float, 2)
    assert Choice(["a"]) == Choice(["a"]) != Choice(["b"])


def test_a_failed_registration_leaves_no_trace():
    registry = Registry()
    registry.register("first", int, [("size", Int)])
    with pytest.raises(ValueError, match="already registered"):
        registry.register("first", int, [])
    with pytest.raises(ValueError, match="'size'"):
        registry.register("second", str, [("fresh", Int), ("size", Float)])
    assert "second" not in registry and not registry.contains_parameter("fresh")
    registry.register("second", str, [("size", Int)])
    assert registry.keys == ["first", "second"] and registry["second"] == (str, ["size"])
    assert registry.validate_parameter("size", "3") == 3
    with pytest.raises(ValueError, match="size is required"):
        registry.validate_parameter("size", None)


def test_built_in_specs_are_the_ones_users_declare(registry):
    options = [
        ("n_heads", Int),
        ("query_dimensions", Int),
        ("local_context", Int),
        ("feature_map", Optional(Callable)),
        ("softmax_temp", Optional(Float)),
        ("attention_dropout", Optional(Float, 0.1)),
        ("length_limit", Optional(Int, 512)),
        ("event_dispatcher", Optional(EventDispatcherInstance, "")),
    ]
    registry.register("mine", dict, options)
    assert "mine" in AttentionBuilder().available_attentions
