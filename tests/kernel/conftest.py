import pytest

from tests.support.kernels import KERNELS, use_kernel


@pytest.fixture(params=KERNELS)
def kernel(request):
    with use_kernel(request.param) as chosen:
        yield chosen
