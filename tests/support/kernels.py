"""Run a test on every kernel: each CPU path of the compiled one that this machine has, and the twin."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest

from streamrec import _kernel
from streamrec._kernel import _plain

try:
    from streamrec._kernel import _compiled
except ImportError:
    _compiled = None

KERNELS = [*(_compiled.cpu_paths() if _compiled else ["not-built"]), "python"]


def require_compiled():
    if _compiled is None:
        pytest.skip("needs the compiled kernel")
    return _compiled


@contextmanager
def use_kernel(name):
    """Make `streamrec._kernel` the named one inside the block."""
    with ExitStack() as stack:
        chosen = _plain if name == "python" else require_compiled()
        if chosen is _compiled:
            stack.callback(chosen.use_cpu_path, chosen.cpu_path())
            chosen.use_cpu_path(name)
        shared = {name: getattr(chosen, name) for name in _plain.__all__ if hasattr(_kernel, name)}
        stack.enter_context(mock.patch.multiple(_kernel, **shared))
        yield _kernel


@pytest.fixture(params=KERNELS)
def kernel(request):
    with use_kernel(request.param) as chosen:
        yield chosen
