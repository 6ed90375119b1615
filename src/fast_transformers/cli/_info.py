"""`fast-transformers info`: what a bug report needs."""

import platform
from importlib.metadata import PackageNotFoundError, version

import torch

from ..backends import native, triton
from ._machine import backend_on


def _version(distribution: str) -> str:
    try:
        return version(distribution)
    except PackageNotFoundError:
        return "not installed"


def _availability(reason: str | None) -> str:
    return f"unavailable, because {reason}" if reason else "available"


def run() -> None:
    backend = backend_on(torch.device("cpu"))
    print(f"fast-transformers-next: {_version('fast-transformers-next')}")
    print(f"python: {platform.python_version()}")
    print(f"torch: {torch.__version__}")
    print(f"platform: {platform.platform()}")
    print(f"threads: {torch.get_num_threads()}")
    for index in range(torch.cuda.device_count()):
        print(f"cuda:{index}: {torch.cuda.get_device_name(index)}")
    print(f"backend: {backend}")
    print("portable: available")
    print(f"native: {_availability(native.unavailable())}")
    print(f"triton: {_availability(triton.unavailable())}")
