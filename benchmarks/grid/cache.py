"""The peers' results in a JSON file, which several runs may read and extend at once."""

import fcntl
import hashlib
from pathlib import Path

import msgspec

from benchmarks.grid.cell import Cell
from benchmarks.grid.peers import Peers, run_peers

VERSION = 1  # raise it when the same cell would give other results: new rows, engines, proxy or scoring


def cached_peers(cell: Cell, path: Path | None) -> Peers:
    if path is None:
        return run_peers(cell)
    key = f"{cell.seed}:{hashlib.sha256(msgspec.json.encode((VERSION, cell))).hexdigest()[:16]}"
    peers = _read(path).get(key)
    if peers is None:
        peers = run_peers(cell)
        _add(path, key, peers)
    return peers


def _read(path: Path) -> dict[str, Peers]:
    return msgspec.json.decode(path.read_bytes(), type=dict[str, Peers]) if path.exists() else {}


def _add(path: Path, key: str, peers: Peers) -> None:
    """Writers take turns, and a reader sees the old file or the new."""
    with open(f"{path}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        draft = Path(f"{path}.new")
        draft.write_bytes(msgspec.json.encode({**_read(path), key: peers}))
        draft.replace(path)
