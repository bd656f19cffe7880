"""How long a 30 MB request, or a burst of long prompts, stalls another client's stream.

    python -m benchmarks.large_bodies

The watched stream has an engine of its own, and a token every 5 ms. Its longest gap is the stall.
"""

import http.client
import json
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from itertools import pairwise

from benchmarks.rig import StubEngine, report
from tests.support.processes import running

CHAT = "/v1/chat/completions"
GAP_S, LIMIT_S = 0.005, 0.05


def chat(content):
    return json.dumps({"stream": True, "messages": [{"role": "user", "content": content}]}).encode()


LOADS = {
    "20 small prompts": [chat("pause " * 1000)] * 20,
    "30 MB of text": [chat("ebb and flow " * 2_400_000)],
    "30 MB in 200,000 parts": [chat([{"text": "ebb and flow " * 11}] * 200_000)],
    "200 prompts of 60 KB": [chat(f"{n} ebb flow " * 4700) for n in range(200)],
    "200 prompts of 400 KB": [chat(f"{n} ebb flow " * 31_000) for n in range(200)],
}


def post(port, body):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    connection.request("POST", CHAT, body)
    return connection.getresponse()


def send_all(port, load):
    def send(body):
        with post(port, body) as answer:
            assert answer.read().endswith(b"[DONE]\n\n"), answer.status

    with ThreadPoolExecutor(len(LOADS[load])) as threads:
        list(threads.map(send, LOADS[load]))


def longest_gap_s(port, sender, load):
    """The sender is another process, so that its threads do not delay our clock."""
    endless = {"messages": [], "stream": True, "max_tokens": 10**5, "gap_s": GAP_S}
    with post(port, json.dumps(endless)) as watched:
        sending, times_s = sender.submit(send_all, port, load), [time.monotonic()]
        while not sending.done():
            watched.read1()
            times_s.append(time.monotonic())
    sending.result()
    return max(later - earlier for earlier, later in pairwise(times_s))


def main():
    with (
        StubEngine(1024) as short,
        StubEngine(1024) as long,
        tempfile.NamedTemporaryFile("w", suffix=".json") as file,
    ):
        buckets = [
            {"id": "short", "max_input_tokens": 500, "plain": {"worker_ids": [short.url]}},
            {"id": "long", "min_input_tokens": 501, "plain": {"worker_ids": [long.url]}},
        ]
        json.dump({"worker_urls": [short.url, long.url], "buckets": buckets}, file)
        file.flush()
        with running("serve", "--config", file.name) as server, ProcessPoolExecutor(1) as sender:
            sender.submit(time.sleep, 1).result()
            gaps_s = {load: [longest_gap_s(server.port, sender, load) for _ in range(3)] for load in LOADS}
    report(
        {name: ", ".join(f"{gap_s * 1000:.0f} ms" for gap_s in gaps) for name, gaps in gaps_s.items()},
        {"no gap exceeds 50 ms": max(map(max, gaps_s.values())) <= LIMIT_S},
    )


if __name__ == "__main__":
    main()
