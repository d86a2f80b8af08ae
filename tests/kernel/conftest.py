from tests.support import kernels

kernel = kernels.kernel
