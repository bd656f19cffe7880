"""Builds the kernels for this processor, once."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
from contextlib import suppress
from ctypes import CDLL
from pathlib import Path
from tempfile import TemporaryDirectory

_FOLDER = Path(__file__).parent
_MATHS_FLAGS = ["-O3", "-fopenmp-simd", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math"]
_X86_FLAGS = ["-march=native", "-mprefer-vector-width=512"]
_TIMEOUT_S = 20


class CompileError(Exception):
    pass


def compile_kernels(**constants: int) -> CDLL:
    native = _X86_FLAGS if platform.machine() == "x86_64" else ["-mcpu=native"]
    defines = [f"-D{name}={value}" for name, value in constants.items()]
    command = [*shlex.split(os.environ.get("CC") or "cc"), *_MATHS_FLAGS, *native, *defines]
    # The macros name the compiler and the processor's features, so that machines can share a home folder.
    macros = _run([*command, "-E", "-dM", "-x", "c", os.devnull])
    sources = sorted(_FOLDER.glob("*.[ch]"))
    key = hashlib.sha256(repr((command, macros, [each.read_bytes() for each in sources])).encode())
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    cached = Path(cache, "tidegate", f"kernels-{key.hexdigest()[:32]}.so")
    with suppress(OSError):
        return CDLL(str(cached))
    try:
        with TemporaryDirectory() as folder:
            built, units = os.path.join(folder, cached.name), map(str, _FOLDER.glob("*.c"))
            _run([*command, "-shared", "-fPIC", "-pthread", "-o", built, *units, "-lm"])
            with suppress(OSError):  # where the cache cannot be written, each start compiles
                cached.parent.mkdir(parents=True, exist_ok=True)
                Path(shutil.copy(built, cached.with_suffix(f".{os.getpid()}"))).replace(cached)
                return CDLL(str(cached))
            return CDLL(built)
    except OSError as error:
        raise CompileError(str(error)) from error


def _run(command: list[str]) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CompileError(str(error)) from error
    if done.returncode:
        first_line, *_ = done.stderr.strip().split("\n")
        raise CompileError(f"{command[0]} failed: {first_line}")
    return done.stdout
