"""Writes JSON lines from a thread, so that a slow disk or an unread pipe never stalls the relay."""

import os
import queue
import threading

import msgspec

MAX_PENDING_BATCHES = 64
CLOSE_WAIT_S = 1.0
_encode_lines = msgspec.json.Encoder().encode_lines


class LineWriter:
    """Owns one file, the thread that writes to it, and the records that are yet to be written."""

    def __init__(self, descriptor: int) -> None:
        self.records: list[msgspec.Struct] = []
        self.dropped = 0
        self._descriptor = descriptor
        self._batches: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._write, name="log", daemon=True)
        self._thread.start()

    def flush(self) -> None:
        if self._batches.qsize() >= MAX_PENDING_BATCHES:
            self.dropped += len(self.records)
        elif self.records:
            self._batches.put(_encode_lines(self.records))
        self.records.clear()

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
