"""Runs a Tidegate command as a process on loopback."""

import itertools
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

START_LIMIT_S = 120
IDLE_GAUGES = ("requests_waiting", "requests_inflight")


def _own_ports():
    """Below those that the system hands out, which another test could be given before ours is bound."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    ports = list(range(20_000 + worker % 8, 32_000, 8))
    random.shuffle(ports)
    return itertools.cycle(ports)


_ports = _own_ports()


def free_port():
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", port := next(_ports))):
            return port


def wait_until(condition, limit_s=15, what="the condition"):
    end_s = time.monotonic() + limit_s
    while not (result := condition()):
        assert time.monotonic() < end_s, f"{what} did not hold within {limit_s} s"
        time.sleep(0.02)
    return result


def parse_samples(page):
    return [sample for family in text_string_to_metric_families(page) for sample in family.samples]


def metric_total(samples, name, labels):
    """The sum of the series of `tidegate_NAME` that have these labels, or `None` if there is none."""
    values = [s.value for s in samples if s.name == f"tidegate_{name}" and labels.items() <= s.labels.items()]
    return sum(values) if values else None


class Server:
    """A process, its port and its log. Its methods block, so a test with mock engines uses `rig.Gateway`."""

    def __init__(self, process, port, log_path):
        self.process, self.port, self.url = process, port, f"http://127.0.0.1:{port}"
        self._log_path = log_path

    @property
    def exit_code(self):
        """`None` while it runs."""
        return self.process.poll() if isinstance(self.process, subprocess.Popen) else self.process.exitcode

    def log(self):
        return self._log_path.read_text()

    def call(self, path, body=None, headers=None, method=None):
        """Status, headers and body; status 0 if nothing listens."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"content-type": "application/json", **(headers or {})}
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        try:
            with urllib.request.urlopen(request, timeout=120) as answer:
                return answer.status, answer.headers, answer.read()
        except urllib.error.HTTPError as error:
            return error.code, error.headers, error.read()
        except urllib.error.URLError:
            return 0, {}, b""

    def metric(self, name, **labels):
        return metric_total(parse_samples(self.call("/metrics")[2].decode()), name, labels)

    def wait_for(self, path):
        def answers():
            assert self.exit_code is None, f"the server exited:\n{self.log()}"
            return self.call(path)[0] == 200

        wait_until(answers, START_LIMIT_S, f"200 from {path}")

    def wait_until_idle(self):
        wait_until(lambda: all(self.metric(gauge) == 0 for gauge in IDLE_GAUGES), what="gauges at zero")


@contextmanager
def running(*arguments, wait_for="/ready", port=None, env=None, program=(sys.executable, "-m", "tidegate")):
    """`running("serve", "--worker-urls", url)`. A traceback in its output fails the test."""
    port = port or free_port()
    command = [*program, *map(str, arguments), "--port", str(port)]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | (env or {}))
        server = Server(process, port, Path(log.name))
        try:
            if wait_for:
                server.wait_for(wait_for)
            yield server
            assert "Traceback" not in server.log(), server.log()
        except BaseException:
            print(server.log()[-5000:])
            raise
        finally:
            process.send_signal(signal.SIGKILL)
            process.wait()
