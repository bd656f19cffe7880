"""Writes JSON lines from a thread, so that a slow disk or an unread pipe never stalls the relay."""

import os
import queue
import threading

import msgspec

MAX_PENDING_BATCHES = 64
CLOSE_WAIT_S = 1.0
_encode_into = msgspec.json.Encoder().encode_into


class LineWriter:
    """Owns one file, the thread that writes to it, and the lines that are yet to be written."""

    def __init__(self, descriptor: int) -> None:
        self.dropped = 0
        self._lines = bytearray()
        self._descriptor = descriptor
        self._batches: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._write, name="log", daemon=True)
        self._thread.start()

    def add(self, record: msgspec.Struct) -> None:
        """Encoded now, while it is in the processor's cache."""
        _encode_into(record, self._lines, -1)
        self._lines += b"\n"

    def flush(self) -> None:
        if self._batches.qsize() >= MAX_PENDING_BATCHES:
            self.dropped += self._lines.count(b"\n")
        elif self._lines:
            self._batches.put(bytes(self._lines))
        self._lines.clear()

    def close(self) -> None:
        self.flush()
        self._batches.put(None)
        self._thread.join(CLOSE_WAIT_S)

    def _write(self) -> None:
        while (batch := self._batches.get()) is not None:
            try:
                while batch:
                    batch = batch[os.write(self._descriptor, batch) :]
            except OSError:
                self.dropped += batch.count(b"\n")
        os.close(self._descriptor)
