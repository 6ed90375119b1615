"""`use_backend`, the automatic choice, and FAST_TRANSFORMERS_ISA."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch
from backends.native.harness import BUILDS, guarded

from fast_transformers import use_backend
from fast_transformers.backends import native
from fast_transformers.backends.native import _library
from fast_transformers.functional import linear_attention, softmax_attention
from fast_transformers.functional.selection import top_keys

X = torch.linspace(-1, 1, 80).view(1, 5, 2, 8)


def runs_natively(action=lambda: softmax_attention(X, X, X)):
    with guarded() as ran:
        action()
    return bool(ran)


@pytest.fixture
def restart(monkeypatch):
    """A function that forgets the choice of kernels, as if the process were new."""

    def forget():
        for module, name in (_library, "active"), (native, "_unavailable"), (native, "_warn_once"):
            monkeypatch.setattr(module, name, cache(getattr(module, name).__wrapped__))

    forget()
    return forget


def test_the_innermost_request_wins_and_ends_with_its_block():
    assert runs_natively()
    with use_backend("portable"):
        with use_backend("native"):
            assert runs_natively()
        assert not runs_natively()
        with pytest.raises(KeyError), use_backend("native"):
            raise KeyError
        assert not runs_natively()
    assert runs_natively()


@pytest.mark.parametrize("length", [1, 16, 1024])
def test_plain_calls_of_any_size_are_native(length):
    x = torch.randn(1, length, 2, 8)
    assert runs_natively(lambda: softmax_attention(x, x, x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("length", [1, 3, 15, 16, 17, 513])
def test_the_automatic_choice_changes_no_result_and_hides_no_nan(length, causal, dtype):
    q, k, v = (torch.randn(3, length, heads, 2, dtype=dtype) for heads in (2, 1, 1))
    q[0, 0] = k[1, -1] = torch.nan
    with use_backend("portable"):
        expected = softmax_attention(q, k, v, causal=causal)
    torch.testing.assert_close(softmax_attention(q, k, v, causal=causal), expected, equal_nan=True)
    assert expected[0, 0].isnan().all() and expected[1, -1].isnan().all()


def test_a_request_belongs_to_its_thread():
    with ThreadPoolExecutor(1) as other:
        with use_backend("portable"):
            assert other.submit(runs_natively).result()
        request = use_backend("portable")
        other.submit(request.__enter__).result()
        assert runs_natively()
        assert not other.submit(runs_natively).result()
        other.submit(request.__exit__, None, None, None).result()


@pytest.mark.parametrize("attend", [softmax_attention, linear_attention])
@pytest.mark.parametrize(("forward", "backward"), [("native", "portable"), ("portable", "native")])
def test_a_backward_pass_keeps_the_back_end_of_its_forward_pass(attend, forward, backward):
    with use_backend(forward):
        loss = attend(X.clone().requires_grad_(), X, X).sum()
    with use_backend(backward):
        assert runs_natively(loss.backward) == (forward == "native")


@pytest.mark.parametrize("name", ["", "cuda", "Native", None])
def test_an_unknown_name_lists_the_known_ones(name):
    with pytest.raises(ValueError, match="portable, native, triton"), use_backend(name):
        pass


@pytest.mark.parametrize("attend", [softmax_attention, linear_attention])
def test_what_is_refused_on_request_runs_portably_otherwise(attend):
    calls = {
        "not float64": lambda: attend(X.double(), X.double(), X.double()),
        "torch.func": lambda: torch.func.vmap(attend)(X[None], X[None], X[None]),
    }
    expected = attend(X, X, X)
    for reason, call in calls.items():
        with use_backend("native"), pytest.raises(RuntimeError, match=f"native .*{reason}"):
            call()
        torch.testing.assert_close(call().float().view_as(expected), expected)


def test_an_operator_that_a_back_end_lacks_stays_portable():
    with use_backend("triton"):
        assert not runs_natively(lambda: top_keys(X, X, 2))
        with pytest.raises(RuntimeError, match=r"triton back end cannot run this scan call: \w"):
            linear_attention(X.double(), X.double(), X.double())


@pytest.mark.parametrize(("contents", "cure"), [(None, "install GCC"), (b"junk", "reinstall")])
def test_without_kernels_one_warning_gives_the_cure(contents, cure, tmp_path, monkeypatch, restart):
    expected = softmax_attention(X, X, X)
    if contents:
        (tmp_path / "kernels_baseline.so").write_bytes(contents)
    monkeypatch.setattr(native, "__path__", [str(tmp_path)])
    restart()
    with pytest.warns(RuntimeWarning, match=cure) as warnings:
        for _ in range(2):
            torch.testing.assert_close(softmax_attention(X, X, X), expected)
    assert len(warnings) == 1
    with use_backend("native"), pytest.raises(RuntimeError, match=cure):
        softmax_attention(X, X, X)


def test_kernels_of_another_version_are_noticed():
    with pytest.raises(RuntimeError, match="another version"):
        _library.active().run("a_kernel_of_another_version")
    with pytest.raises(RuntimeError, match="disagree on the arguments"):
        _library.active().run("softmax", q=X)


@pytest.mark.parametrize("cap", ["", *_library.INSTRUCTION_SETS])
def test_the_environment_caps_the_instruction_set(cap, monkeypatch, restart):
    monkeypatch.setenv("FAST_TRANSFORMERS_ISA", cap)
    assert native.instruction_set() == (cap if cap in BUILDS else BUILDS[-1])
    assert runs_natively()


def test_a_cap_never_raises_the_instruction_set(monkeypatch, restart):
    monkeypatch.setenv("FAST_TRANSFORMERS_ISA", "avx512")
    monkeypatch.setattr(_library, "supported_builds", lambda: ("baseline",))
    assert native.instruction_set() == "baseline"


def test_a_misspelt_cap_is_an_error(monkeypatch, restart):
    monkeypatch.setenv("FAST_TRANSFORMERS_ISA", "avx")
    with pytest.raises(ValueError, match=r"FAST_TRANSFORMERS_ISA is 'avx'.*baseline, avx2, avx512"):
        softmax_attention(X, X, X)


def test_every_instruction_set_that_torch_uses_is_found():
    capability = torch.backends.cpu.get_cpu_capability().lower()
    assert (capability if capability.startswith("avx") else "baseline") in BUILDS
