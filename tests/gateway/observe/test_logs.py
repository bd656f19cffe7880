import asyncio
import os
import time

import msgspec

from tests.support.mock_engine import until
from tidegate.wire.request_log import RequestRecord

TRACEPARENT = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"


async def test_the_access_log_has_one_line_a_request_however_it_ends(serve, engine):
    gateway = await serve(engine, max_inflight_requests=1, max_waiting_queue_length=2)
    tenant = 'a"\\ {<b>'

    def send(name, **fields):
        headers = {
            "x-request-id": name,
            "x-tenant-id": tenant,
            "traceparent": TRACEPARENT,
            "tracestate": "a=1",
        }
        return gateway.ask("a private prompt", headers=headers, **fields)

    engine.hold()
    first = send("first")
    await until(lambda: engine.running)
    waited, left = send("waited", stream=True), send("left")
    await gateway.until_metric("requests_waiting", 2)
    await send("refused")
    await send("unknown", model="absent")
    left.cancel()
    await asyncio.sleep(0.1)
    await gateway.until_metric("requests_waiting", 1)
    engine.release()
    await asyncio.gather(first, waited)
    engine.fail("dies_mid_stream")
    await send("cut", stream=True)
    await gateway.send_bytes(b"not HTTP\r\n\r\n")

    await until(lambda: len(gateway.access_log()) == 7)
    *ours, garbage = gateway.access_log()
    lines = {line["id"]: line for line in ours}
    assert {name: (line["outcome"], line["status"]) for name, line in lines.items()} == {
        "first": ("completed", 200),
        "waited": ("completed", 200),
        "left": ("cancelled", 0),
        "refused": ("refused", 503),
        "unknown": ("invalid", 404),
        "cut": ("failed", 200),
    }
    assert (garbage["outcome"], garbage["status"]) == ("invalid", 400)
    line = lines["waited"]
    assert (line["tenant"], line["engine"], line["output_tokens"]) == (tenant, engine.url, len(engine.words))
    assert 100 <= line["wait_ms"] <= line["first_token_ms"] <= line["total_ms"]
    assert lines["refused"]["reason"] == "queue_full"
    assert {line["traceparent"] for line in ours} == {TRACEPARENT}
    seen = engine.requests[0].headers
    assert (seen["traceparent"], seen["tracestate"], seen["x-request-id"]) == (TRACEPARENT, "a=1", "first")
    assert "private" not in gateway.log()


async def test_the_request_log_keeps_shapes_and_shared_prefixes_but_no_text(serve, engine, tmp_path):
    path = tmp_path / "requests.jsonl"
    gateway = await serve(engine, request_log=str(path), access_log=False)
    opening = "private " * 300
    for ending in ("one " * 300, "two " * 300):
        await gateway.ask(opening + ending, stream=True, max_tokens=9)
    await until(lambda: path.read_text().count("\n") == 2)

    first, second = msgspec.json.Decoder(RequestRecord).decode_lines(path.read_bytes())
    assert first.blocks[:2] == second.blocks[:2] and first.blocks[2] != second.blocks[2]
    assert (first.outcome, first.output_tokens, first.max_output_tokens) == (
        "completed",
        len(engine.words),
        9,
    )
    assert first.prompt_tokens == round(len(engine.requests[0].raw) / engine.bytes_per_token)
    assert time.time() - 120 < first.arrival_s <= second.arrival_s < time.time()
    assert "private" not in path.read_text()
    assert not gateway.access_log()


async def test_a_log_that_cannot_be_written_costs_lines_and_no_request(serve, engine, tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    reader = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    gateway = await serve(engine, request_log=str(path))
    os.close(reader)
    for _ in range(3):
        assert (await gateway.ask()).status == 200
    await gateway.until_metric("log_lines_dropped_total", 3)
