"""What stands between the client and the engine. Each front is fresh for its run, and gives its URL."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from benchmarks.real_engines.engines import SLOTS
from benchmarks.real_engines.programs import serving
from benchmarks.real_engines.scoring import Targets
from tests.support.processes import free_port

HAPROXY_CONFIG = """\
global
  nbthread 1
  maxconn 2000
listen front
  mode http
  bind 127.0.0.1:{port}
  monitor-uri /ready
  timeout connect 5s
  timeout client 60s
  timeout server 60s
  timeout queue {queue_timeout_ms}ms
  option abortonclose
  option http-no-delay
  option http-server-close  # llama-server closes after a stream, which fails a request that reuses it
  server engine {engine_address} maxconn {cap}
"""


@contextmanager
def tidegate(engine_url: str, targets: Targets) -> Iterator[str]:
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [
        *(sys.executable, "-m", "tidegate", "serve", "--host", "127.0.0.1", "--port", port),
        *("--worker-urls", engine_url),
        *("--ttft-slo-ms", targets.first_token_ms, "--tpot-slo-ms", targets.gap_ms),
    ]
    with serving(command, f"{url}/ready"):
        yield url


@contextmanager
def haproxy(engine_url: str, targets: Targets) -> Iterator[str]:
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "haproxy.cfg")
        config.write_text(
            HAPROXY_CONFIG.format(
                port=port,
                queue_timeout_ms=targets.first_token_ms // 2,
                engine_address=engine_url.removeprefix("http://"),
                cap=SLOTS,
            )
        )
        with serving(["haproxy", "-db", "-f", config], f"{url}/ready"):
            yield url


def no_limit(engine_url: str, _: Targets) -> AbstractContextManager[str]:
    return nullcontext(engine_url)


OURS = "Tidegate"
FRONTS: dict[str, Callable[[str, Targets], AbstractContextManager[str]]] = {
    OURS: tidegate,
    "HAProxy": haproxy,
    "no limit": no_limit,
}
