"""Each private use of torch, in and out of the situation that it is there to detect."""

from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from fast_transformers._support.torch_internals.backward import (
    after_backward,
    batched,
    in_checkpoint,
    materialised,
    next_node,
    recomputing_node,
)
from fast_transformers._support.torch_internals.modes import (
    as_plain_tensors,
    dispatch_modes,
    is_watched,
    map_instances,
    step_recorder,
    without_dispatch_modes,
    without_function_modes,
)
from fast_transformers._support.torch_internals.modules import (
    CALL_HOOK_TABLES,
    COMPILED_CALL,
    HOOK_TABLES,
    MODULE_CALL,
    dict_versions,
    has_global_hooks,
    has_hooks,
)
from fast_transformers._support.torch_internals.tensors import (
    ChangeWatch,
    layout_check,
    ordinary,
    version,
)
from fast_transformers._support.torch_internals.tracing import (
    assert_in_graph,
    constant_when_compiling,
    is_eager,
    is_exporting,
    is_profiling,
    is_transformed,
    needs_plain_torch,
)


class Functions(TorchFunctionMode):
    seen = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen += 1
        return func(*args, **(kwargs or {}))


class Operators(TorchDispatchMode):
    seen = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen += 1
        return func(*args, **(kwargs or {}))


def answers(question, run):
    """What `question(x)` says each time that `run(function, x)` calls its function."""
    found = []
    run(lambda x: found.append(question(x)) or x.sin(), torch.ones(2, requires_grad=True))
    return found


def plainly(function, x):
    function(x)


def under(manager):
    def run(function, x):
        with manager():
            function(x)

    return run


def mapped(function, x):
    torch.vmap(function)(x)


def traced(function, x):
    torch.jit.trace(function, x, check_trace=False)


def checkpointed(reentrant):
    return lambda function, x: checkpoint(function, x, use_reentrant=reentrant).sum().backward()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("question", "run"),
    [
        (lambda x: not ordinary(x), mapped),
        (lambda x: not ordinary(x), traced),
        (lambda x: not ordinary(x), under(Operators)),
        (lambda x: not ordinary(x), under(forward_ad.dual_level)),
        (lambda x: not is_eager(), mapped),
        (lambda x: is_transformed(), mapped),
        (lambda x: needs_plain_torch(), under(forward_ad.dual_level)),
        (lambda x: is_profiling(), under(torch.autograd.profiler.profile)),
        (lambda x: is_watched(), under(Functions)),
        (lambda x: bool(dispatch_modes()), under(Operators)),
        (lambda x: in_checkpoint(), checkpointed(True)),
        (lambda x: in_checkpoint(), checkpointed(False)),
    ],
)
def test_a_situation_is_detected(question, run):
    assert answers(question, plainly) == [False]
    assert set(answers(question, run)) == {True}


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_recomputation_knows_its_node(reentrant):
    before = next_node()
    first, again = answers(lambda _: recomputing_node(), checkpointed(reentrant))
    assert first is None and before <= again < next_node()


def test_a_batch_of_gradients_and_the_end_of_a_backward_pass_are_noticed():
    x, seen = torch.ones(2, requires_grad=True), []
    y = x.sin()
    y.register_hook(lambda gradient: seen.append(batched(gradient)))
    y.register_hook(lambda _: after_backward(lambda: seen.append("end")))
    torch.autograd.grad(y, x, torch.ones(2), retain_graph=True)
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert seen == [False, "end", True, "end"]


def test_flags_that_stand_for_values_are_seen():
    negated, zeros = torch.ones(2)._neg_view(), torch._efficientzerotensor(2)
    assert not ordinary(negated) and not ordinary(zeros)
    assert materialised(zeros) is None
    assert not materialised(negated).is_neg()


def test_changes_in_place_are_counted():
    x = torch.ones(4)
    watch, before = ChangeWatch(x), version(x)
    assert not watch.changed()
    x[1:].add_(1)
    assert watch.changed() and version(x) == before + 1


def test_modes_can_be_found_and_put_aside():
    recorder = Functions()
    recorder.records_kernels = True
    with recorder:
        assert step_recorder() is recorder
        with Functions():
            assert step_recorder() is None
        with without_function_modes():
            torch.ones(2)
    with Operators() as operators, without_dispatch_modes():
        torch.ones(2)
    assert recorder.seen == operators.seen == 0


def test_a_subclass_can_be_put_aside_and_be_found_among_arguments():
    class Marked(torch.Tensor):
        pass

    x = torch.ones(2).as_subclass(Marked)
    with as_plain_tensors():
        assert type(x + 1) is torch.Tensor
    assert map_instances(Marked, len, ([x], {"a": x, "b": 7})) == ([2], {"a": 2, "b": 7})


def test_an_assertion_in_the_graph_fails():
    assert_in_graph(torch.tensor(True), "never")
    with pytest.raises(RuntimeError, match="the reason"):
        assert_in_graph(torch.tensor(False), "the reason")


def test_a_constant_is_marked_as_torch_would():
    ours = constant_when_compiling(lambda: 1)
    assert vars(ours) == vars(torch.compiler.assume_constant_result(lambda: 1))


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_every_kind_of_hook_is_found(kind):
    module = nn.Identity()
    with getattr(module, f"register_{kind}_hook")(print):
        assert has_hooks(module) and not has_global_hooks()
        assert any(vars(module)[name] for name in HOOK_TABLES)
        assert any(vars(module)[name] for name in CALL_HOOK_TABLES) == ("forward" in kind)
    assert not has_hooks(module)


@pytest.mark.parametrize("kind", ["forward", "forward_pre"])
def test_global_hooks_are_found(kind):
    with getattr(nn.modules.module, f"register_module_{kind}_hook")(print):
        assert has_global_hooks()


def test_a_module_is_called_and_compiled_by_these_names():
    module = nn.Identity()
    assert all(hasattr(nn.Module, name) for name in MODULE_CALL)
    module.compile(backend="eager")
    assert COMPILED_CALL in vars(module)


def test_a_dicts_version_changes_with_it():
    tables = [{"a": 1}, OrderedDict()]
    before = dict_versions(tables)
    assert dict_versions(tables) == before
    for table in tables:
        table["a"] = 2
    assert all(map(int.__ne__, dict_versions(tables), before))


def test_a_layout_check_sees_all_but_values():
    x = torch.ones(3, 3)
    check = layout_check([x])
    assert check(torch.zeros(3, 3))
    assert not any(map(check, [x.T, x[:2], x.int(), x.to("meta"), x._neg_view(), nn.Parameter(x)]))


def test_compiling_is_not_exporting():
    class Asking(nn.Module):
        def forward(self, x):
            return x + is_exporting()

    x = torch.zeros(1)
    assert Asking()(x) == 0
    assert torch.compile(Asking(), fullgraph=True, backend="eager")(x) == 0
    assert torch.export.export(Asking(), (x,)).module()(x) == 1
