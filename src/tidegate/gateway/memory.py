"""Sets up the allocator and the garbage collector for a relay's short-lived buffers."""

import ctypes
import gc
from contextlib import suppress

YOUNG_OBJECTS = 20_000  # a request leaves no cycles, so collections find little and can be rare
OWN_PAGES_BYTES = 192 * 2**10
KEPT_HEAP_BYTES = 8 * 2**20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_memory() -> None:
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS)
    # Left alone, glibc returns each prompt's pages to the kernel only to fault them in again for the next,
    # until it has seen a large buffer; from then on it keeps those too. We want the opposite of both.
    with suppress(AttributeError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, KEPT_HEAP_BYTES)
        mallopt(_M_MMAP_THRESHOLD, OWN_PAGES_BYTES)
