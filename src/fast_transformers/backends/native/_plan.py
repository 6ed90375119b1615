"""A kernel call that is packed once, and then made again and again on other tensors."""

from array import array
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from torch import Tensor

from . import _library
from ._arguments import Layout, packed_calls


class Plan:
    """Repeats a call on tensors of the same shapes, strides and dtypes, into fresh outputs.

    `inputs` gives the place among the arguments of each field that is one, and `outputs` names
    the fields to return: one name, or a tuple.
    """

    def __init__(
        self,
        layout: Layout,
        fields: Mapping[str, Any],
        inputs: Mapping[str, int],
        outputs: str | tuple[str, ...],
    ) -> None:
        self._build, self._kernel = _library.active(), layout.kernel
        self._inputs, self._returned = list(inputs.items()), outputs
        names = [outputs] if isinstance(outputs, str) else outputs
        self._outputs = [(x, tuple(fields[x].shape), fields[x].dtype) for x in names]
        self._words = array("Q", layout.pack(fields))
        offsets, word = layout.offsets(fields), self._words.itemsize
        self._addresses = [(name, offsets[name] // word) for name in (*inputs, *names)]
        self._threads = offsets["threads"] // word

    def is_current(self) -> bool:
        """Whether the kernels that it was made for are still the ones in use."""
        try:
            return self._build is _library.active()
        except _library.Unavailable:
            return False

    def run(self, arguments: Sequence[Any]) -> Any:
        fields = {}
        for name, place in self._inputs:
            fields[name] = like = arguments[place]
        for name, shape, dtype in self._outputs:
            fields[name] = (
                like.new_empty(*shape)
                if like.dtype is dtype
                else like.new_empty(shape, dtype=dtype)
            )
        self._build.run(self._kernel, plan=self, **fields)
        if isinstance(self._returned, str):
            return fields[self._returned]
        return tuple([fields[name] for name in self._returned])

    def pack(self, fields: Mapping[str, Any]) -> bytes:
        words = self._words[:]
        for name, place in self._addresses:
            words[place] = fields[name].data_ptr()
        words[self._threads] = fields["threads"]
        return words.tobytes()


def record_plan(
    call: Callable[[], Any], arguments: Mapping[str, Any], optional: Collection[str]
) -> tuple[Any, Plan | None]:
    """The result of `call`, and a plan if all its work was one kernel's.

    That kernel must take every tensor among the `arguments` as it lies, under the same name. Its
    other tensors must be what is returned, or else empty or `optional`: the plan leaves these out.
    """
    with packed_calls() as calls:
        result = call()
    if len(calls) != 1:
        return result, None
    layout, fields = calls[0]
    tensors = {name: x for name, x in fields.items() if isinstance(x, Tensor)}
    inputs = {name: i for i, (name, x) in enumerate(arguments.items()) if isinstance(x, Tensor)}
    for name in inputs:
        if name not in tensors or tensors.pop(name).data_ptr() != arguments[name].data_ptr():
            return result, None
    names = {id(x): name for name, x in tensors.items() if x.is_contiguous()}
    outputs = [names.get(id(x), "") for x in (result if isinstance(result, tuple) else [result])]
    left_out = tensors.keys() - outputs
    if not all(outputs) or any(tensors[name].numel() for name in left_out.difference(optional)):
        return result, None
    fields = {**fields, **dict.fromkeys(left_out.intersection(optional))}
    returned = tuple(outputs) if isinstance(result, tuple) else outputs[0]
    return result, Plan(layout, fields, inputs, returned)
