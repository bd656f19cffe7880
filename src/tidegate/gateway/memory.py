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
    # By default glibc returns a freed prompt's pages to the kernel, and faults them in again for the next.
    # Once it has freed one large buffer, it raises its thresholds and keeps even large buffers. Fixed
    # thresholds make it keep small buffers and return large ones.
    with suppress(AttributeError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, KEPT_HEAP_BYTES)
        mallopt(_M_MMAP_THRESHOLD, OWN_PAGES_BYTES)
