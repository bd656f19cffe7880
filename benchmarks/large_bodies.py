"""How long a 30 MB request, or a burst of long prompts, stalls another client's stream.

    python -m benchmarks.large_bodies

The watched stream has an engine of its own, and a token every 5 ms. Its longest gap is the stall.
"""

import http.client
import json
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.rig import StubEngine, report
from tests.support.gateway import running

CHAT = "/v1/chat/completions"
GAP_S, LIMIT_S = 0.005, 0.05


def chat(content):
    return json.dumps({"stream": True, "messages": [{"role": "user", "content": content}]}).encode()


LOADS = {
    "20 small prompts": [chat("pause " * 1000)] * 20,
    "30 MB of text": [chat("ebb and flow " * 2_400_000)],
    "30 MB in 1,200,000 parts": [chat([{"text": "ebb and flow"}] * 1_200_000)],
    "200 prompts of 60 KB": [chat(f"{n} ebb flow " * 4700) for n in range(200)],
    "200 prompts of 400 KB": [chat(f"{n} ebb flow " * 31_000) for n in range(200)],
}


def post(port, body):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    connection.request("POST", CHAT, body)
    return connection.getresponse()


def longest_gap_s(port, bodies):
    watched = post(port, json.dumps({"messages": [], "stream": True, "max_tokens": 10**5, "gap_s": GAP_S}))
    done, gaps_s = threading.Event(), []

    def watch():
        last_s = time.monotonic()
        while not done.is_set():
            watched.read1()
            gaps_s.append(time.monotonic() - last_s)
            last_s += gaps_s[-1]

    def send(body):
        with post(port, body) as answer:
            assert answer.read().endswith(b"[DONE]\n\n"), answer.status

    with watched, ThreadPoolExecutor(len(bodies) + 1) as threads:
        watcher = threads.submit(watch)
        try:
            list(threads.map(send, bodies))
        finally:
            done.set()
        watcher.result()
    return max(gaps_s)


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
        with running("serve", "--config", file.name) as server:
            gaps_s = {
                name: [longest_gap_s(server.port, load) for _ in range(3)] for name, load in LOADS.items()
            }
    report(
        {name: ", ".join(f"{gap_s * 1000:.0f} ms" for gap_s in gaps) for name, gaps in gaps_s.items()},
        {"no gap exceeds 50 ms": max(map(max, gaps_s.values())) <= LIMIT_S},
    )


if __name__ == "__main__":
    main()
