"""TLS in both directions, and engines that are found rather than listed."""

import asyncio
import ssl

import aiohttp
import pytest
import trustme

from tests.support.messages import chat_body
from tests.support.mock_engine import until


def server_context(certificate):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    certificate.configure_cert(context)
    return context


async def test_tls_to_clients_and_to_engines(serve, mock, tmp_path):
    authority, stranger = trustme.CA(), trustme.CA()
    authority.cert_pem.write_to_path(ca_file := str(tmp_path / "ca.pem"))
    own = authority.issue_cert("127.0.0.1")
    own.private_key_and_cert_chain_pem.write_to_path(cert_file := str(tmp_path / "gateway.pem"))
    engine = await mock(tls=server_context(own))
    untrusted = await mock(tls=server_context(stranger.issue_cert("127.0.0.1")))
    misnamed = await mock(tls=server_context(authority.issue_cert("engine.invalid")))
    gateway = await serve(
        worker_urls=[engine.url, untrusted.url, misnamed.url],
        worker_ca_file=ca_file,
        ssl_certfile=cert_file,
        max_body_bytes=2**21,
        tls=ssl.create_default_context(cafile=ca_file),
    )
    answers = await asyncio.gather(*(gateway.ask("x" * size, stream=True) for size in (1, 2**10, 2**18)))
    assert all(answer.is_whole_stream for answer in answers)
    assert (await gateway.post("/tokenize", json=chat_body())).status == 200
    assert (await gateway.ask("x" * 2**22)).status == 413

    async def distrusted():
        engines = (await gateway.admin("GET", "/admin/engines")).json["engines"]
        return ["certificate" in (each["problem"] or "").lower() for each in engines] == [False, True, True]

    await until(distrusted)
    assert not untrusted.probes and not misnamed.probes
    gateway.url = gateway.url.replace("https:", "http:")
    with pytest.raises(aiohttp.ClientError):
        await gateway.get("/health")


async def test_engines_follow_a_watched_file(serve, mock, tmp_path):
    old, new = await mock(), await mock()
    (path := tmp_path / "engines.txt").write_text(f"{old.url}\n")
    gateway = await serve(worker_file=str(path))
    old.hold(after_tokens=1)
    stream = gateway.ask(stream=True)
    await until(lambda: old.running)

    path.write_text(f"# rolled over\n{new.url}\n")
    await gateway.until_metric("engine_ready", 1, engine=new.url)
    assert await gateway.metric("engine_ready", engine=old.url) is None
    assert (await gateway.ask()).headers["x-tidegate-engine"] == new.url
    old.release()
    assert (await stream).is_whole_stream


async def test_engines_are_found_by_name(serve, engine):
    gateway = await serve(worker_dns=[f"http://localhost:{engine.port}"])
    assert (await gateway.ask()).headers["x-tidegate-engine"] == engine.url
