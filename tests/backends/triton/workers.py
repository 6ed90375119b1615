"""What runs in the interpreting process that conftest.py starts."""

import os
import runpy
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from fast_transformers import use_backend

_module = cache(runpy.run_path)


def run(path, name, arguments):
    torch.manual_seed(0)
    with use_backend("triton"):
        _module(path)[name](**arguments)


def prepare_to_interpret():
    os.environ["TRITON_INTERPRET"] = "1"
    np.seterr(all="ignore")  # Both sides of a tl.where are computed.
    # torch.empty now gives NaN, which shows any element that a kernel fails to write.
    torch._C._set_deterministic_algorithms(True)
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    # Outside debug mode, these checks are computed for every int32 operation and then ignored.
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)

    # A call within a kernel patches triton.language anew, which is most of the interpreter's time.
    # Only Triton's own functions can see a module that the launch has not patched.
    InterpretedFunction.__call__ = _patching_once_per_launch(InterpretedFunction)


def _patching_once_per_launch(interpreted):
    call, launch, patched = interpreted.__call__, interpreted.run, set()

    def run_kernel(self, *arguments, **options):
        patched.clear()
        return launch(self, *arguments, **options)

    def call_function(self, *arguments, **options):
        if self.fn.__module__ in patched:
            return self.rewrite()(*arguments, **options)
        patched.add(self.fn.__module__)
        return call(self, *arguments, **options)

    interpreted.run = run_kernel
    return call_function
