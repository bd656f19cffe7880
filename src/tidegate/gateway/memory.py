"""Sets up the allocator and the garbage collector for a relay's short-lived buffers.

By default glibc returns a freed prompt's pages to the kernel, and faults them in again for the next, which
costs more than all our work on the prompt. So the heap keeps its pages, and gives the free ones back only
now and then.
"""

import asyncio
import ctypes
import gc

from tidegate.gateway.intake.offload import LARGE_BODY_BYTES

YOUNG_OBJECTS = 20_000  # a request leaves no cycles, so collections find little and can be rare
OWN_PAGES_BYTES = 4 * LARGE_BODY_BYTES  # the most that a prompt decoded here takes, at four bytes a character
KEPT_HEAP_BYTES = 64 * 2**20
TRIM_EVERY_S = 2.0
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


async def manage_memory() -> None:
    """Runs until it is cancelled, or returns at once with a C library other than glibc."""
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS)
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "malloc_trim"):
        return
    libc.mallopt(_M_TRIM_THRESHOLD, KEPT_HEAP_BYTES)
    libc.mallopt(_M_MMAP_THRESHOLD, OWN_PAGES_BYTES)
    while True:
        await asyncio.sleep(TRIM_EVERY_S)
        libc.malloc_trim(ctypes.c_size_t(0))
