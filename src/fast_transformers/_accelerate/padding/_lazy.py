"""Tensors that know where their padding is, and the way that each call on them takes."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ..._support.torch_internals.backward import in_checkpoint
from ..._support.torch_internals.modes import as_plain_tensors
from ..._support.torch_internals.tensors import share_memory, version, without_memory
from ...functional import softmax_attention
from ...functional.dense import REPLACEMENTS
from ...functional.sdpa import heads_first
from . import _operations as operations
from ._forms import Axes, Form, Partial, Rows, Tokens, data_of, leaves, mapped
from ._gradients import Adopt, Outlet
from ._rules import axes_of_result, by_rule, in_place_by_rule, is_known
from ._scope import CHECKPOINTED, Scope, current
from ._tape import Slot, Tape

_OFF_THE_TAPE = count(-1, -1)  # Numbers for the calls that come once padding has been computed.


class Followed(Tensor):
    """A tensor that comes from a padded input."""

    def whole(self) -> Tensor:
        raise NotImplementedError

    def by_rows(self, function: Callable[[Tensor], Tensor], *weights: Tensor | None) -> Any:
        """function(self), for a layer of ours that treats each row, or each token, alone."""
        if self.is_floating_point():
            return rowwise(function, [self], leaves(Tensor, weights))
        return _make(Call("embedding", function, (self,), {}))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, writes = operations.identify(func)
        kwargs = kwargs or {}
        if name in operations.METADATA and args and not writes:
            with as_plain_tensors():
                return func(
                    args[0].plain if type(args[0]) is Marked else args[0], *args[1:], **kwargs
                )
        if not (args and isinstance(args[0], Followed)) and not leaves(Followed, (args, kwargs)):
            # They are in a container that we do not know.
            with as_plain_tensors():
                return func(*args, **kwargs)
        if name in operations.LIKE_THE_FIRST and args:
            args = _outline(name, args[0]), *args[1:]
        elif func is torch.autograd.grad:
            args = args[0], _observed(args[0], args[1]), *args[2:]
        elif name in operations.LIKE_THE_SECOND and len(args) > 1 and isinstance(args[1], Tensor):
            func, args = _without_second(name, func, *args)
        elif name in operations.ALONG and "axis" in kwargs:
            kwargs = {"dim" if key == "axis" else key: x for key, x in kwargs.items()}
        elif name == "linear" and args:
            args = start(args[0]), *args[1:]
        return _make(Call(name, func, args, kwargs, writes or bool(kwargs.get("inplace"))))


def _outline(name: str, x: Tensor) -> Tensor:
    """A `zeros_like` takes the strides too, and we know those only for rows in their order."""
    if type(x) is not Lazy:
        return x
    rows = x.form
    is_usual = isinstance(rows, Rows) and rows.axes in ((0,), (0, 1)) and rows.data.is_contiguous()
    if name.endswith("_like") and not is_usual:
        return x
    return torch.empty(x.shape, dtype=x.dtype, device="cpu")


def _observed(outputs: Any, inputs: Any) -> Any:
    """The tensors by which to differentiate results that did not need the padding."""
    if not all(is_known(x.form) for x in leaves(Lazy, outputs)):
        return inputs
    return mapped(Lazy, lambda x: x.outlet.open() if x.outlet else x, inputs)


def _without_second(name: str, function: Any, x: Tensor, other: Tensor, *rest: Any) -> Any:
    if name in ("to", "type_as"):
        return Tensor.to, (x, other.device, other.dtype, *rest)
    return getattr(Tensor, name.removesuffix("_as")), (x, tuple(other.shape))


class Marked(Followed):
    """All of it is there: no dense layer has come yet."""

    plain: Tensor
    tokens: Tokens
    axes: Axes | None

    @classmethod
    def of(cls, plain: Tensor, tokens: Tokens, axes: Axes) -> "Marked":
        marked = plain.as_subclass(cls)
        marked.plain, marked.tokens, marked.axes = plain, tokens, axes
        return marked

    def whole(self) -> Tensor:
        return self.plain


class Lazy(Followed):
    """Its padded positions are computed only if somebody turns out to need them."""

    form: Form
    scope: Scope
    slot: Slot
    family: Slot  # The same for tensors that may share their memory.
    outlet: Outlet | None
    versions: tuple[
        int | None, int | None
    ]  # Its own and its data's, when autograd last linked them.

    @classmethod
    def of(cls, form: Form, scope: Scope, slot: Slot, family: Slot | None = None) -> "Lazy":
        lazy: Any = without_memory(cls, form.shape, data_of(form).dtype)
        lazy.scope, lazy.slot, lazy.family = scope, slot, family or slot
        lazy.become(form, links=True)
        scope.alive[slot] = lazy
        return lazy  # type: ignore[no-any-return]

    def become(self, form: Form, links: bool = False) -> None:
        self.form, self.outlet = form, None
        with as_plain_tensors():
            if links and data_of(form).requires_grad and torch.is_grad_enabled():
                if isinstance(form, Rows):
                    self.outlet = Outlet(form)
                    self.form = self.outlet.rows
                self.scope.sources.link(self, self.slot, self.form)
            self.versions = version(self), version(data_of(form))

    def needs_its_padding(self, reason: str) -> None:
        if self.scope.is_open:
            self.scope.give_up(reason)
        elif current.scope is not None and not self.scope.has_given_up:
            # Some models forget the mask in a step, and so read the padding in their cache.
            for scope in current.scope, self.scope:
                scope.give_up("a later call reads its padded positions")

    def whole(self) -> Tensor:
        """The true tensor once its scope has given up. Before that, padding means nothing."""
        form = self.form
        if isinstance(form, Rows):
            self.become(form := self.outlet.open() if self.outlet else form.filled().contiguous())
        with as_plain_tensors():
            was_changed = version(self) != self.versions[0]
        if was_changed:
            with torch.enable_grad():
                self.become(Adopt.apply(data_of(form), self))  # type: ignore[no-untyped-call]
        return data_of(form)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached only from code that is no Python."""
        for x in leaves(Lazy, (args, kwargs)):
            x.needs_its_padding("it runs compiled code")
        return Call("", func, args, kwargs or {}).on_whole_tensors()


class Call(NamedTuple):
    name: str
    function: Any
    args: Any
    kwargs: dict[str, Any]
    writes: bool = False
    weights: Sequence[Tensor] = ()  # What the function reads beside its arguments.
    draws: bool = False

    @property
    def target(self) -> Any:
        """What it writes to, if anything."""
        return (*self.args, *self.kwargs.values())[0] if self.writes else self.kwargs.get("out")

    def on_whole_tensors(self) -> Any:
        args, kwargs = mapped(Followed, lambda x: x.whole(), (self.args, self.kwargs))
        return REPLACEMENTS.get(self.function, self.function)(*args, **kwargs)


def _make(call: Call) -> Any:
    followed = leaves(Followed, (call.args, call.kwargs))
    if not followed:
        return call.on_whole_tensors()
    if not (lazies := [x for x in followed if type(x) is Lazy]):
        return _on_marked(call, followed)
    if reason := _obstacle(call, lazies) or _clash(call, followed):
        return _in_full(reason, call, lazies)
    result = _without_padding(call, lazies)
    reason = f"it calls {call.name} on padded positions"
    return _in_full(reason, call, lazies) if result is NotImplemented else result


def _on_marked(call: Call, marked: list[Marked]) -> Any:
    x, result = marked[0], call.on_whole_tensors()
    if call.writes and call.name in operations.VIEWS | operations.INTRUSIVE:  # As `transpose_`.
        x.axes = None
    if call.writes and call.name == "requires_grad":
        increment_version(x.plain)  # Only then does torch tie a view, as x is, to its base anew.
    if result is x.plain:
        return x
    if type(result) is not Tensor or x.axes is None or call.writes:
        return result
    if in_checkpoint():
        if current.scope is not None:
            current.scope.lack = CHECKPOINTED
        return result
    args, kwargs = mapped(Marked, Marked.whole, (call.args, call.kwargs))
    places = {
        y.axes
        and axes_of_result(
            call.name, call.function, args, kwargs, y.tokens, y.axes, y.plain, result
        )
        for y in marked
    }
    axes = places.pop()
    is_clear = not places and all(y.tokens is x.tokens for y in marked)
    return Marked.of(result, x.tokens, axes) if axes and is_clear else result


def _obstacle(call: Call, lazies: list[Lazy]) -> str | None:
    scope, target = lazies[0].scope, call.target
    if not scope.is_open or scope.has_given_up or any(x.scope is not scope for x in lazies):
        return "it mixes the tensors of two calls"
    if in_checkpoint():
        return CHECKPOINTED
    if not call.name or call.name in operations.INTRUSIVE:
        return f"it calls {call.name or 'an unknown function'} on padded positions"
    if target is None or not leaves(Lazy, target):
        return None
    is_alone = (
        call.writes
        and call.name in operations.ELEMENTWISE - {"detach"}
        and type(target) is Lazy
        and not isinstance(target.form, Tensor)
        and sum(x.family == target.family for x in scope.alive.values()) == 1
        and (torch.is_grad_enabled() or not target.requires_grad)
    )
    return None if is_alone else "it changes padded positions in place"


def _clash(call: Call, followed: list[Followed]) -> str | None:
    """Where one input's padding meets another's real tokens, the result is no padding."""
    if call.name in operations.ELEMENTWISE and any(type(x) is Marked for x in followed):
        layouts = [(x.form if type(x) is Lazy else x, x.dim()) for x in followed]
        found = {
            (x.tokens, *(axis - rank for axis in x.axes))
            for x, rank in layouts
            if isinstance(x, (Rows, Marked)) and x.axes
        }
        if len(found) > 1:
            return "it joins the tokens of two inputs"
    return None


def _without_padding(call: Call, lazies: list[Lazy]) -> Any:
    """NotImplemented if only the true padding can decide the call."""
    first, tape, target = lazies[0], lazies[0].scope.tape, call.target
    result = arguments = None
    if type(target) is Lazy or (
        target is None and not all(isinstance(x.form, Tensor) for x in lazies)
    ):
        arguments = _kept(call, tape)
        given, named = mapped(Lazy, lambda x: x.form, arguments)
        if target is None:
            result = by_rule(call.name, call.function, given, named)
        else:
            may_overwrite = not (torch.is_grad_enabled() or tape.is_random)
            result = in_place_by_rule(call.name, call.function, given, named, may_overwrite)
    if result is None:
        if type(target) is Lazy or not all(is_known(x.form) for x in lazies):
            return NotImplemented
        result = call.on_whole_tensors()

    forms = leaves((Rows, Partial, Tensor), result)
    draws = call.draws or operations.draws(call.name, call.args, call.kwargs)
    aliases = target is None and not draws and _may_alias(call, lazies, forms)
    if not aliases and all(isinstance(x, Tensor) for x in forms):
        return result
    if aliases and len(lazies) > 1:
        return NotImplemented
    changes_nothing = call.name in operations.CASTS and data_of(result) is data_of(first.form)
    if changes_nothing and call.name != "contiguous" and "memory_format" not in call.kwargs:
        return first
    arguments = mapped(Lazy, lambda x: x.slot, arguments or _kept(call, tape))
    number = first.scope.record(call.function, arguments, call.weights, result if draws else None)
    if target is not None:
        target.become(result, links=True)
        return target
    return _as_lazy(result, first.scope, number, first.family if aliases else None)


def _kept(call: Call, tape: Tape) -> Any:
    def kept(x: Tensor) -> Tensor:
        return x if type(x) is Lazy else tape.kept(x.plain if type(x) is Marked else x)

    return mapped(Tensor, kept, (call.args, call.kwargs))


def _as_lazy(result: Any, scope: Scope, call: int, family: Slot | None = None) -> Any:
    slots = (Slot(call, place) for place in count())
    return mapped((Rows, Partial, Tensor), lambda x: Lazy.of(x, scope, next(slots), family), result)


def _may_alias(call: Call, lazies: list[Lazy], results: list[Form]) -> bool:
    """Whether in torch the results may share a lazy argument's memory. Our strides may differ."""
    is_view = call.name in operations.VIEWS and not leaves(Tensor, call.args[1:])
    if is_view or call.name in operations.CASTS:
        return bool(results)
    tensors = [data_of(x) for x in results if not isinstance(x, Rows)]
    return any(share_memory(x, data_of(y.form)) for x in tensors for y in lazies)


def _in_full(reason: str, call: Call, lazies: list[Lazy]) -> Any:
    for x in lazies:
        x.needs_its_padding(reason)
    result, scope, target = call.on_whole_tensors(), lazies[0].scope, call.target
    if not scope.is_open:
        return result
    # An autograd Function may yet get one of these tensors, so their links follow every change.
    if target is not None:
        for x in list(scope.alive.values()):
            whole = x.whole()
            if version(whole) != x.versions[1] or whole.requires_grad > x.requires_grad:
                x.become(whole, links=True)
        return target if type(target) is Lazy and result is target.form else result
    results = leaves(Tensor, result) if torch.is_grad_enabled() else []
    if any(share_memory(x, data_of(y.form)) for x in results for y in lazies):
        return _as_lazy(result, scope, next(_OFF_THE_TAPE))
    return result


def start(x: Any) -> Any:
    """The input of a dense layer. If it is marked, this is where its padding is dropped."""
    if type(x) is not Marked:
        return x
    scope, tokens, axes, plain = current.scope, x.tokens, x.axes, x.plain
    if scope is None or scope.why_not or tokens not in scope.masks:
        return plain
    if in_checkpoint():
        scope.lack = CHECKPOINTED
        return plain
    if axes is None or max(axes) == plain.dim() - 1 or not plain.is_floating_point():
        return plain
    scope.has_skipped, kept = True, scope.tape.kept(plain)
    number = scope.record(Tensor.clone, ((kept,), {}))
    return _as_lazy(Rows(tokens, axes, tokens.take(kept, axes)), scope, number)


def rowwise(
    function: Callable[..., Tensor], tensors: Any, weights: Sequence[Tensor], draws: bool = False
) -> Any:
    """function(*tensors), which are (..., width), and of which it treats each row alone."""
    return _make(Call("rowwise", function, tuple(map(start, tensors)), {}, False, weights, draws))


def attend_heads_first(*args: Any, **options: Any) -> Any:
    """`functional.sdpa.heads_first`, for followed tensors."""
    return _make(Call("scaled_dot_product_attention", heads_first, args, options))


def attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """`functional.softmax_attention`, whose tensors may be followed."""
    if any(isinstance(x, Followed) for x in (q, k, v, *options.values())):
        return _make(Call("attend", softmax_attention, (q, k, v), options))
    return softmax_attention(q, k, v, **options)
