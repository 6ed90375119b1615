"""Without a private name of torch or transformers the plain path runs, and the handle says so."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fast_transformers
from fast_transformers._accelerate.routes.first_pass import FirstPass
from fast_transformers._support import private_names
from fast_transformers._support.private_names import FAULTS, home_of, private
from fast_transformers._support.torch_internals import checkpoints

INTERNALS = Path(fast_transformers.__file__).parent / "_support" / "torch_internals"
SOURCE = "".join(path.read_text(encoding="utf-8") for path in sorted(INTERNALS.glob("*.py")))
NAMES = re.findall(r'(?:private|home_of)\(\s*"(torch[\w.]*:[\w.]+)"', SOURCE)
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="each case runs in a fork")


def run_without(*cases):
    program = Path(__file__).with_name("without_names.py")
    done = subprocess.run([sys.executable, program, *cases], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_these_releases_have_every_name():
    from fast_transformers._accelerate.huggingface import routes  # noqa: F401

    assert not any(FAULTS.values()) and checkpoints.numbering_fault() is None


@pytest.mark.slow
def test_no_check_depends_on_the_modes_at_import():
    program = """
import torch
with torch.inference_mode(), torch.device("meta"), torch.autocast("cpu"):
    from fast_transformers._support.private_names import FAULTS
assert not any(FAULTS.values()), FAULTS
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_no_name_is_fetched_any_other_way():
    code = re.sub(r'""".*?"""|"[^"\n]*"', "", SOURCE, flags=re.DOTALL)
    assert len(NAMES) > 25
    assert re.findall(r"\btorch(?:\.\w+)*\._[A-Za-z]\w*", code) == ["torch._assert"]


def test_a_name_that_fails_has_a_stand_in(monkeypatch):
    monkeypatch.setattr(private_names, "FAULTS", faults := {"torch": []})
    assert private("torch:ones", None) is torch.ones and home_of("torch:pi", 0.0) is torch
    assert private("torch:ones", 1, lambda ones: ones("")) == private("torch._gone:name", 1) == 1
    assert home_of("torch:pi", 3).pi == 3
    assert faults["torch"] == [
        "torch.ones behaves otherwise than we know it to",
        "torch._gone.name is missing",
    ]


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_setting_that_cannot_be_traced_must_not_have_changed(monkeypatch, reentrant):
    monkeypatch.setattr(checkpoints, "numbering_fault", lambda: "a name is missing")
    memory, now, x = FirstPass(), [2.0], torch.ones(1, requires_grad=True)

    def forward():
        return checkpoint(lambda x: x * (x * memory.same(now[0])), x, use_reentrant=reentrant)

    y, now[0] = forward(), 3.0
    y.backward(retain_graph=True)
    assert x.grad == 4
    with pytest.raises(RuntimeError, match="because a name is missing"):
        (y + forward()).backward()


@needs_fork
@pytest.mark.slow
def test_names_are_gone_or_changed():
    run_without(
        ",".join(NAMES),
        "torch._C:_current_autograd_node=",
        "torch._C._autograd:_get_sequence_nr=",
        "torch._C._autograd:_top_saved_tensors_default_hooks=",
        "torch._C:_is_fwd_grad_enabled=",
        "transformers.utils.output_capturing:_active_collector",
        "transformers.integrations.sdpa_attention:sdpa_attention_forward",
    )


@needs_fork
@pytest.mark.sweep
def test_each_name_alone_is_gone():
    run_without(*NAMES)
