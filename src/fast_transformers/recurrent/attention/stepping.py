"""Any type that states a causal rule, one token at a time."""

from typing import Any

from torch import Tensor

from ..._masks.objects import MaskLike
from ...attention import InnerAttention
from ...attention.context import Rotate
from ...attention_registry import AttentionRegistry, RecurrentAttentionRegistry
from ..steps import check_batch, check_token, real_tokens, state_or_memory, stepped
from ..stored import Reading
from ..twin import declared_twin, twin_of
from ._continuation import Continuation, State


class Stepping(InnerAttention):
    """Put before a type among the bases of a class, it makes that type's recurrent form."""

    _step_helpers = Continuation, Reading

    def forward(  # type: ignore[override]
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        state: State | None = None,
        memory: State | None = None,
        *,
        inputs: Tensor | None = None,
        rotate_again: Rotate | None = None,
    ) -> tuple[Tensor, State]:
        """One step on (N, H, ·) tensors. Types with gates need `inputs` (N, d_model).

        `memory` is a deprecated name for `state`.
        """
        check_token("query", query, 3)
        tokens = query.unsqueeze(1), key.unsqueeze(1), value.unsqueeze(1)
        inputs = None if inputs is None else inputs.unsqueeze(1)
        y, state = self._go_on(
            *tokens, state_or_memory(state, memory), None, inputs, rotate_again, True
        )
        return y.squeeze(1), state

    def prefill(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        state: State | None = None,
        *,
        length_mask: MaskLike = None,
        inputs: Tensor | None = None,
        rotate_again: Rotate | None = None,
    ) -> tuple[Tensor, State]:
        """The steps for (N, L, H, ·) tensors at once."""
        real = real_tokens(length_mask, keys)
        extras = {"inputs": inputs, "rotate_again": rotate_again}
        if result := stepped(self, (queries, keys, values), (), state, real, **extras):
            return result
        return self._go_on(queries, keys, values, state, real, inputs, rotate_again, False)

    def _go_on(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        state: State | None,
        real: Tensor | None,
        inputs: Tensor | None,
        rotate_again: Rotate | None,
        is_step: bool,
    ) -> tuple[Tensor, State]:
        if isinstance(state, Reading):
            return self.attend(q, k, v, state), state
        if state:
            check_batch(state, q)
        context = Continuation(state, real, self._gate_inputs(inputs, k), is_step, rotate_again)
        return self.attend(q, k, v, context), context.next_state()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """No module holds a derived class, so a pickle names the type that it came from."""
        if parallel := vars(type(self)).get("_derived_from"):
            return _new_stepping, (parallel,), self.__getstate__()  # type: ignore[no-untyped-call]
        return super().__reduce_ex__(protocol)


def stepping_class(kind: Any) -> Any:
    """The recurrent form of a type of self attention, or None if it has none."""
    if not (isinstance(kind, type) and issubclass(kind, InnerAttention)):
        return None
    if not (kind._has_rule() and kind.can_be_causal):
        return None
    if declared_twin(kind) is None:
        members = {"__module__": kind.__module__, "__doc__": kind.__doc__, "_derived_from": kind}
        twin_of(kind)(type(f"Recurrent{kind.__name__}", (Stepping, kind), members))
    return declared_twin(kind)


def _new_stepping(parallel: type) -> Any:
    return object.__new__(stepping_class(parallel))


def register_steps() -> None:
    """Lets the recurrent builders know each parallel type that can step, by the same name."""
    known = RecurrentAttentionRegistry
    for name in AttentionRegistry.keys:
        kind, option_names = AttentionRegistry[name]
        twin = stepping_class(kind)
        if twin is None or (
            name in known and (name not in known._yielding or known[name][0] is twin)
        ):
            continue
        specs = {option: AttentionRegistry._specs[option] for option in option_names}
        # An option that a program has registered otherwise for its own steps stays the program's.
        if all(known._specs.get(option, spec) == spec for option, spec in specs.items()):
            known._offer(name, twin, list(specs.items()))
