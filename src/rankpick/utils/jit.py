"""The Numba decorators shared by all compiled kernels."""

from typing import Any

from numba import njit
from numba.extending import register_jitable

# fastmath excludes `nnan` and `ninf`, which would remove NaN checks. `forceinline` makes the summation order
# identical in freshly compiled and cached code. `nogil` lets other threads run during a kernel call.
_OPTIONS: Any = {"error_model": "numpy", "fastmath": {"reassoc", "contract", "arcp", "nsz"}}
kernel = njit(cache=True, nogil=True, forceinline=True, **_OPTIONS)

# Large kernels compile faster if each function is either called only from Python or only from compiled code.
outer_kernel = njit(cache=True, nogil=True, **_OPTIONS)
subroutine = register_jitable(forceinline=True, **_OPTIONS)
