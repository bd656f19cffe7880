"""The gateway's child. It reads its configuration as one line of JSON, and lives until its stdin closes."""

import os
import sys
import threading

import msgspec

from tidegate.config.options import EngineConfig
from tidegate.engine.server import run


def _exit_with_parent() -> None:
    while os.read(sys.stdin.fileno(), 4096):
        pass
    os._exit(0)


if __name__ == "__main__" and (line := sys.stdin.buffer.readline()):
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    run(msgspec.json.decode(line, type=EngineConfig), announce=False)
