"""The gateway's CPU time for a request, a streamed event and a refusal, beside other routers'.

    python -m benchmarks.relay_cpu ["PEER --host 127.0.0.1 --port {port} --worker-urls {urls}" ...]

It needs `wrk`, `taskset` and two cores. The gateway has one; wrk and two engines that answer at once share
the other. `{spare_port}` is free for a peer's metrics. Figures are medians of three rounds.
"""

import argparse
import json
import os
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager

import psutil

from benchmarks.rig import StubEngine, report
from tests.support.processes import Server, free_port, wait_until

TIDEGATE = f"{sys.executable} -m tidegate serve --port {{port}} --worker-urls {{urls}}"
REFUSING = f"{TIDEGATE} --max-inflight-requests 1 --max-waiting-queue-length 0"
CHAT = "/v1/chat/completions"
EVENTS, EVENT_GAP_S = 100, 0.02
SCRIPT = """
local sent, text = 0, string.rep("high water ", %d / 11)
request = function()
  sent = sent + 1
  local messages = '"messages":[{"role":"user","content":"' .. (sent %% 64) .. text .. sent .. '"}]'
  return wrk.format("POST", nil, nil, '{' .. messages .. ',%s')
end
"""


@contextmanager
def gateway(command, urls, headers=None):
    port = free_port()
    line = command.format(port=port, spare_port=free_port(), urls=" ".join(urls))
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = psutil.Popen(["taskset", "-c", "0", *shlex.split(line)], **quiet)
    try:
        server, hello = (
            Server(process, port, None),
            {"model": "m", "messages": [{"role": "user", "content": "Hi"}]},
        )
        wait_until(lambda: server.call(CHAT, hello, headers)[0] == 200, 60, f"an answer from `{line}`")
        time.sleep(1)
        yield server
    finally:
        process.kill()
        process.wait()


def cpu_us(server, prompt_bytes, connections=64, seconds=3, refused=False, headers=None, **order):
    """For each request that wrk completes."""
    with tempfile.NamedTemporaryFile("w", suffix=".lua") as script:
        script.write(SCRIPT % (prompt_bytes, json.dumps({"model": "m", **order})[1:]))
        script.flush()
        load = ["-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "20s", "-s", script.name]
        for header in ({"content-type": "application/json"} | (headers or {})).items():
            load += ["-H", ": ".join(header)]
        before_s = sum(server.process.cpu_times()[:2])
        summary = subprocess.check_output(["wrk", *load, server.url + CHAT], text=True)
        spent_s = sum(server.process.cpu_times()[:2]) - before_s
    if ("Non-2xx" in summary) != refused or "Socket errors" in summary:
        sys.exit(f"Unexpected answers:\n{summary}")
    return spent_s * 1e6 / int(re.search(r"(\d+) requests in", summary)[1])


def measure(command, urls):
    with gateway(command, urls) as server:
        streams = {"stream": True, "max_tokens": EVENTS, "gap_s": EVENT_GAP_S}
        return {
            "1 KB request, us": cpu_us(server, 1000, max_tokens=200),
            "32 KB request, us": cpu_us(server, 32_000, max_tokens=200),
            # Streams that the end cuts short are paid for and not counted, alike for every gateway.
            "event, us": cpu_us(server, 1000, 300, 7, **streams) / EVENTS,
            "resident MiB": server.process.memory_info().rss / 2**20,
        }


def measure_refusal(urls):
    with gateway(REFUSING, urls) as server:
        return cpu_us(server, 1000, refused=True, max_tokens=1, gap_s=60)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", nargs="*")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    os.sched_setaffinity(0, {1})
    with StubEngine(1024) as one, StubEngine(1024) as other:
        urls, commands = [one.url, other.url], [TIDEGATE, *args.peers]
        rounds = [[measure(command, urls) for command in commands] for _ in range(args.rounds)]
        refusal_us = statistics.median(measure_refusal(urls) for _ in range(args.rounds))
    figures = {}
    for row in rounds[0][0]:
        own, *peers = (
            statistics.median(each[index][row] for each in rounds) for index in range(len(commands))
        )
        beside = (
            f"; peers {[round(peer) for peer in peers]}; {own / min(peers):.2f} times the best"
            if peers
            else ""
        )
        figures[row] = f"{own:.0f}{beside}"
    served_us = statistics.median(each[0]["1 KB request, us"] for each in rounds)
    figures["refusal, us"] = f"{refusal_us:.0f}; {refusal_us / served_us:.2f} times a served request"
    report(figures, {"a refusal costs less than a served request": refusal_us < served_us})


if __name__ == "__main__":
    main()
