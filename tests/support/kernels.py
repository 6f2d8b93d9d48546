"""Running Triton kernels with and without a GPU, and measuring their error."""

import os

import pytest


def _can_interpret():
    """Before Triton 3.7 the interpreter cannot run a loop whose bound is known only at run time."""
    from importlib.metadata import PackageNotFoundError, version

    try:
        recent = tuple(map(int, version("triton").split(".")[:2])) >= (3, 7)
    except PackageNotFoundError:
        return False
    return recent and os.environ.get("TRITON_INTERPRET") == "1"


interpreted = pytest.mark.skipif(not _can_interpret(), reason="needs the interpreter of Triton 3.7 or later")


def relative_error(actual, expected):
    expected = expected.detach().double().cpu()
    return float((actual.detach().double().cpu() - expected).norm() / expected.norm())
