"""What clients may send, how much, and how slowly."""

import asyncio
import json

import pytest
import pytest_asyncio

from tests.support.messages import CHAT, chat_body, parse_answers, raw_request
from tests.support.mock_engine import MockEngine
from tests.support.rig import started

pytestmark = pytest.mark.asyncio(loop_scope="module")

HEADER_BYTES, BODY_BYTES = 2048, 2**20
CLOSE = "connection: close\r\n"
BODY = json.dumps(chat_body()).encode()
CHUNKS = b"%x\r\n%b\r\n0\r\n\r\n" % (len(BODY), BODY)


def framed(headers, body, version="1.1"):
    head = f"POST {CHAT} HTTP/{version}\r\nhost: x\r\ncontent-type: application/json\r\n{headers}\r\n"
    return head.encode() + body


def body_of_size(size):
    return json.dumps(chat_body("x" * (size - len(json.dumps(chat_body("")))))).encode()


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def engine():
    async with MockEngine() as engine:
        yield engine


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def gateway(engine):
    limits = f"--max-header-bytes {HEADER_BYTES} --max-body-bytes {BODY_BYTES} --max-sequences-per-request 4"
    async with started("--worker-urls", engine.url, *limits.split(), fork=False) as gateway:
        yield gateway
        await gateway.until_metric("intake_bytes", 0)


@pytest.fixture(autouse=True)
def forget_requests(engine):
    engine.requests.clear()


async def test_a_body_passes_up_to_its_limit(gateway, engine):
    (answer,) = await gateway.send_bytes(raw_request(body_of_size(BODY_BYTES), CLOSE))
    assert answer.status == 200 and engine.requests.pop().raw == body_of_size(BODY_BYTES)
    body = body_of_size(BODY_BYTES + 1)
    for request in (
        raw_request(body),
        raw_request(body)[:300],  # the length alone is enough
        raw_request(body, "expect: 100-continue\r\n")[:300],
        framed("transfer-encoding: chunked\r\n", b"%x\r\n%b" % (2 * len(body), body)),
        framed("transfer-encoding: chunked\r\n", b"1;" + b"x" * 3 * BODY_BYTES),
        framed("transfer-encoding: chunked\r\n", b"0\r\nendless: " + b"x" * 3 * BODY_BYTES),
    ):
        (answer,) = await gateway.send_bytes(request)
        assert answer.status == 413 and str(BODY_BYTES) in answer.message
    assert not engine.requests


async def test_headers_pass_up_to_their_limit(gateway):
    (answer,) = await gateway.send_bytes(raw_request(headers=f"{CLOSE}x: {'x' * (HEADER_BYTES - 200)}\r\n"))
    assert answer.status == 200
    for request in (
        raw_request(headers=f"x: {'x' * HEADER_BYTES}\r\n"),
        raw_request(headers="x: y\r\n" * HEADER_BYTES),
        raw_request(path=f"{CHAT}?{'x' * HEADER_BYTES}"),
        b"GET /" + b"x" * 2**20,
        b"GET / HTTP/1.1\r\nendless: " + b"x" * 2**20,
    ):
        (answer,) = await gateway.send_bytes(request)
        assert answer.status == 431 and str(HEADER_BYTES) in answer.message


async def test_sequences_are_counted_over_n_and_prompts(gateway):
    for n, prompts, status in ((4, 1, 200), (2, 2, 200), (5, 1, 400), (3, 2, 400), (1, 5, 400), (0, 1, 400)):
        answer = await gateway.post("/v1/completions", json={"n": n, "prompt": ["x"] * prompts})
        assert answer.status == status, (n, prompts)
    assert "the limit is 4" in (await gateway.ask(n=10**18)).message


@pytest.mark.parametrize("field", ["messages", "tools", "unknown"])
@pytest.mark.parametrize(("opening", "closing"), [(b"[", b"]"), (b'{"a":', b"}")])
async def test_json_may_be_deep_but_not_without_end(gateway, engine, field, opening, closing):
    def nested(depth):
        others = b"" if field == "messages" else b'"messages":[],'
        return b'{%b"%b":[%b0%b]}' % (others, field.encode(), opening * depth, closing * depth)

    assert (await gateway.post(CHAT, data=nested(500))).status == 200
    for depth in (30_000, BODY_BYTES // 7):
        answer = await gateway.post(CHAT, data=nested(depth))
        assert answer.status == 400 and "nested too deeply" in answer.message
    assert len(engine.requests) == 1


async def test_a_body_that_has_to_be_edited_has_a_limited_number_of_fields(gateway):
    for count, status in ((256, 200), (257, 400)):
        body = {"messages": [], **dict.fromkeys(range(count - 1))}
        assert (await gateway.post(CHAT, json=body)).status == status


async def test_every_depth_near_the_limit_gets_an_answer_or_a_400(gateway):
    """Without `model` the body is read again to be edited, from deeper in the stack."""
    statuses = set()
    for depth in range(940, 1010):
        body = b'{"messages":[],"deep":%b%b}' % (b"[" * depth, b"]" * depth)
        statuses.add((await gateway.post(CHAT, data=body)).status)
    assert statuses <= {200, 400}
    assert await gateway.metric("requests_inflight") == 0


@pytest.mark.parametrize(
    "request_bytes",
    [
        framed(f"content-length: {len(CHUNKS)}\r\ntransfer-encoding: chunked\r\n", CHUNKS),
        framed(f"transfer-encoding: chunked\r\ncontent-length: {len(CHUNKS)}\r\n", CHUNKS),
        framed(f"content-length: {len(BODY)}\r\ncontent-length: 0\r\n", BODY),
        framed(f"content-length: {len(BODY)}, {len(BODY)}\r\n", BODY),
        framed(f"content-length: +{len(BODY)}\r\n", BODY),
        framed(f"content-length : {len(BODY)}\r\n", BODY),
        framed(f"content-length: {'9' * 30}\r\n", BODY),
        framed(f"x: y\ncontent-length: {len(BODY)}\r\n", BODY),
        framed(f"x: y\r\n content-length: {len(BODY)}\r\n", BODY),
        framed("transfer-encoding: gzip, chunked\r\n", CHUNKS),
        framed("transfer-encoding: chunked\r\ntransfer-encoding: identity\r\n", CHUNKS),
        framed("transfer-encoding: chunked\r\n", CHUNKS, version="1.0"),
        framed("transfer-encoding: chunked\r\n", CHUNKS.replace(b"\r\n", b"\n")),
        framed("transfer-encoding: chunked\r\n", b"0x" + CHUNKS),
    ],
    ids=range(14),
)
async def test_ambiguous_framing_is_refused_and_nothing_after_it_is_read(gateway, engine, request_bytes):
    before, refusal = await gateway.send_bytes(raw_request() + request_bytes + raw_request())
    assert (before.status, refusal.status, refusal.headers["connection"]) == (200, 400, "close")
    assert len(engine.requests) == 1


async def test_a_chunked_body_arrives_whole_and_without_its_trailers(gateway, engine):
    chunks = b"5;note=1\r\n%b\r\n%x\r\n%b\r\n0\r\nx-late: 1\r\n\r\n" % (BODY[:5], len(BODY) - 5, BODY[5:])
    (answer,) = await gateway.send_bytes(framed(f"{CLOSE}transfer-encoding: chunked\r\n", chunks))
    assert answer.status == 200
    assert engine.requests[0].raw == BODY and "x-late" not in engine.requests[0].headers


async def test_http_1_0_gets_a_stream_that_ends_with_the_connection(gateway):
    (answer,) = await gateway.send_bytes(
        raw_request(chat_body(stream=True), "connection: keep-alive\r\n", "1.0")
    )
    assert answer.is_whole_stream and "transfer-encoding" not in answer.headers


async def test_pipelined_requests_are_answered_in_order(gateway):
    bodies = [chat_body(stream=True), chat_body(), chat_body(model="absent"), chat_body("x" * 2**17)] * 8
    requests = [raw_request(body, f"x-request-id: {n}\r\n") for n, body in enumerate(bodies)]
    *answers, last = await gateway.send_bytes(b"".join(requests) + raw_request(headers=CLOSE))
    assert [answer.headers["x-request-id"] for answer in answers] == [str(n) for n in range(len(bodies))]
    assert [answer.status for answer in answers] == [200, 200, 404, 200] * 8 and last.status == 200


async def test_a_client_that_expects_100_is_told_to_go_on(gateway, engine):
    async with gateway.connection() as (reader, writer):
        writer.write(raw_request(BODY, f"{CLOSE}Expect: 100-continue\r\n").removesuffix(BODY))
        assert await reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
        writer.write(BODY)
        assert parse_answers(await reader.read())[0].status == 200
    assert "expect" not in engine.requests[0].headers


async def test_an_offer_of_http_2_is_declined_and_the_request_served(gateway, engine):
    offer = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAAAAIAAAAB\r\n"
    chunked = framed(f"{offer}transfer-encoding: chunked\r\n", CHUNKS)
    answers = await gateway.send_bytes(raw_request(BODY, offer) + chunked + raw_request(BODY, CLOSE))
    assert [answer.status for answer in answers] == [200] * 3
    assert all(received.raw == BODY and "upgrade" not in received.headers for received in engine.requests)
    (answer,) = await gateway.send_bytes(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
    assert answer.status == 400


async def test_head_gets_no_body(gateway):
    async with gateway.connection() as (reader, writer), asyncio.timeout(15):
        writer.write(f"HEAD /metrics HTTP/1.1\r\n\r\nHEAD /health HTTP/1.1\r\n{CLOSE}\r\n".encode())
        assert [answer.status for answer in parse_answers(await reader.read(), "HEAD")] == [200, 200]
