"""What a family's file says about one of its stacks."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

from torch import Tensor, nn

from . import _borrowing
from .body import Body
from .building import ACTIVATIONS, JOINED, build
from .links import Link, Table, expanded
from .plan import DELTA, FULL, Plan, Unimplemented, require, require_all

# Fields of any config that change nothing in a stack.
_HARMLESS = """transformers_version architectures output_hidden_states return_dict dtype id2label
    label2id problem_type chunk_size_feed_forward is_encoder_decoder use_cache tie_word_embeddings
    initializer_range classifier_dropout pad_token_id bos_token_id eos_token_id"""
# transformers heeds these on any config, declared or not.
_ONLY: dict[str, list[Any]] = {
    "per_layer_config": [None, {}],
    "add_cross_attention": [False],
    "attention_chunk_size": [None],
}


class Files(NamedTuple):
    """What LanguageModel must know beyond the stack, to load and to export a decoder."""

    model_type: str
    architecture: str  # The class with the head.
    prefix: str = "model"  # The stack's name in that class.
    within: str | None = None  # The model_type of a larger model, whose text model this is.
    unused: str = r".*rotary_emb\.inv_freq"  # A pattern for the weights that are left out.
    only: Mapping[str, list[Any]] = MappingProxyType({})  # As in Part, for its head's fields.
    freezes_padding: bool = True  # The padding token's embedding is not trained.
    window_switch: str | None = None  # A field that must be true for the window to count.


NOT_LOADED = Files("", "")


@dataclass(frozen=True, eq=False)
class Part:
    """One stack of a family.

    Attributes:
        name: Its folder among transformers' models, and its class.
        fields: For each option of a Plan, the field of the config that gives it.
        fixed: The options that no field gives.
        modules: For each path in a Body, that of their module. See `links`.
        layers: The path of their list of layers.
        layer_modules: As `modules`, within each layer.
        delta_modules: In a layer of the type DELTA, these replace the entries of its attention.
        harmless: Further fields that change nothing here, or are summed up by those in `fields`.
        only: Fields for which just these values are implemented.
        layer_types: Those that it may have.
        output: The name of its result's class in transformers.modeling_outputs.
        pooler: The name of its child that pools the last state. That may be None, or absent.
            If `modules` has its Linear, a Body can do its work.
        embed: Makes Body's `inputs` of (their module, its first argument), if that holds no ids.
        ignores: Those of Body's arguments that their forward accepts, and does nothing with.
        applies: Tells the parts of one class apart.
        is_borrowed: Whether our layers can hold its weights as they are.
        is_transposed: Its matrices are (inputs, outputs).
        clamps_float16: It guards against overflow in float16, which our layers do not.
        files: For a decoder that LanguageModel loads.
    """

    name: str
    fields: dict[str, str]
    fixed: dict[str, Any]
    modules: Table
    layers: str
    layer_modules: Table
    delta_modules: Table = field(default_factory=dict)
    harmless: str = ""
    only: dict[str, list[Any]] = field(default_factory=dict)
    layer_types: tuple[str, ...] = (FULL,)
    output: str = "BaseModelOutput"
    pooler: str | None = None
    embed: Callable[[Any, Tensor], Tensor] | None = None
    ignores: tuple[str, ...] = ()
    applies: Callable[[Any], bool] = lambda _: True
    is_borrowed: bool = True
    is_transposed: bool = False
    clamps_float16: bool = False
    files: Files = NOT_LOADED

    @property
    def causal(self) -> bool:
        return bool(self.fixed.get("causal"))

    @property
    def cross(self) -> bool:
        return bool(self.fixed.get("cross"))

    @property
    def limits(self) -> dict[str, list[Any]]:
        """`only`, with the fields that any config may have."""
        return _ONLY | {"is_causal": [self.causal, None]} | self.only

    @property
    def known_fields(self) -> set[str]:
        return {*self.fields.values(), *self.limits, *_HARMLESS.split(), *self.harmless.split()}

    def but(self, name: str, **changes: Any) -> "Part":
        """A look-alike. Its tables are merged with these, and None takes an entry out."""
        for key, change in changes.items():
            if isinstance(change, dict):
                merged = getattr(self, key) | change
                changes[key] = {entry: x for entry, x in merged.items() if x is not None}
        return dataclasses.replace(self, name=name, **changes)

    def plan(self, config: Any) -> Plan:
        """Raises Unimplemented for a field or a value that the family's file does not know."""
        require_all(vars(config), self.limits)
        if config.is_heterogeneous and (varying := sorted(config.per_layer_attributes)):
            raise Unimplemented(f"per_layer_config in the config sets {varying[0]}.")
        known = self.known_fields
        for declared in dataclasses.fields(config):
            # A later release may add a field. Its default is how the older checkpoints compute.
            if declared.name not in known:
                require(declared.name, getattr(config, declared.name), [declared.default])
        given: Any = {option: getattr(config, name, None) for option, name in self.fields.items()}
        plan = Plan(**self.fixed | given)
        activations = [x for x, f in ACTIVATIONS.items() if f in JOINED or not plan.joins_gate]
        require(self.fields["activation"], plan.activation, activations)
        for kind in plan.kinds():
            require("An entry of layer_types", kind, list(self.layer_types))
        if len(plan.kinds()) != plan.depth:
            raise Unimplemented(f"layer_types in the config must have {plan.depth} entries.")
        if plan.buckets is not None and not 4 <= plan.buckets < 2 * plan.bucket_reach:
            raise Unimplemented(
                f"relative_attention_num_buckets in the config is {plan.buckets}, but must be at "
                f"least 4, and below twice the largest distance, {plan.bucket_reach}."
            )
        return plan

    def links(self, plan: Plan) -> Iterator[Link]:
        """Which of their modules is which of a Body's. A given Body may lack some of them."""
        yield from expanded(self.modules, "", "")
        shared = {x: y for x, y in self.layer_modules.items() if "attention" not in str(x)}
        for i, kind in enumerate(plan.kinds()):
            table = shared | self.delta_modules if kind == DELTA else self.layer_modules
            yield from expanded(table, f"stack.layers.{i}.", f"{self.layers}.{i}.")

    def borrow(self, module: nn.Module) -> Body:
        """Our layers around the very weights of `module`, in its mode. Raises Unimplemented."""
        plan = self.plan(module.config)
        if module.training:
            require(self.fields.get("layer_dropout", ""), plan.layer_dropout, [0, None])
        body = build(plan)
        if "pooler" in self.modules and getattr(module, "pooler", None) is not None:
            body.pooler = nn.Linear(plan.width, plan.width, device="meta")
        _borrowing.fill(body, module, self.links(plan), self.is_transposed)
        _borrowing.check_dtypes(body, self.clamps_float16)
        return body.train(module.training)
