"""Real engines: the embedded one and llama-server, with the same weights, behind one gateway."""

import asyncio
import signal
import subprocess
from contextlib import ExitStack

import openai
import pytest

from tests.support.mock_engine import until
from tests.support.processes import free_port, running
from tests.support.programs import require
from tests.support.rig import serving

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
STORY = [{"role": "user", "content": "Tell me a long story about the sea."}]


@pytest.fixture
def real_engines():
    """Their processes, by URL: llama-server's first."""
    program = require("llama-server")
    from tests.support.gguf import MODEL, gguf_path

    port = free_port()
    command = [program, "--host", "127.0.0.1", "--port", str(port), "--model", gguf_path()]
    command += ["--alias", "m", "--metrics", "--parallel", "2", "--ctx-size", "1024", "--threads", "1"]
    flags = ["--served-model-name", "m", "--max-num-seqs", 2, "--max-model-len", 512]
    with ExitStack() as stack:
        llama = stack.enter_context(subprocess.Popen(command))
        stack.callback(llama.kill)
        embedded = stack.enter_context(running("engine", MODEL, *flags, wait_for="/health"))
        yield {f"http://127.0.0.1:{port}": llama, embedded.url: embedded.process}


async def test_a_mixed_fleet_serves_openai_and_loses_no_unstarted_request_with_an_engine(real_engines):
    llama, embedded = real_engines
    started = []

    async def tell_story():
        """Its engine, and whether it was told to its end. A failure before any output raises."""
        stream = await client.chat.completions.create(model="m", messages=STORY, max_tokens=12, stream=True)
        started.append(engine := stream.response.headers["x-tidegate-engine"])
        try:
            return engine, [chunk async for chunk in stream][-1].choices[0].finish_reason is not None
        except openai.APIError:
            return engine, False

    async with (
        serving(flags=f"--worker-urls {llama} {embedded} --pacing auto --policy round_robin") as gateway,
        openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="none", max_retries=0) as client,
    ):
        await gateway.until_logged(f"{llama} is up: llama-server")
        await gateway.until_logged(f"{embedded} is up: tidegate")
        assert "is unknown" not in gateway.log(), "both report their load"
        answers = {}
        for _ in real_engines:
            raw = await client.chat.completions.with_raw_response.create(
                model="m", messages=QUESTION, temperature=0, max_tokens=8, extra_body={"priority": 1}
            )
            answers[raw.headers["x-tidegate-engine"]] = raw.parse().choices[0].message.content
        assert "Paris" in answers[llama]
        assert answers[llama] == answers[embedded]

        # The other engine is paused meanwhile, or it could serve the whole queue before this one begins.
        real_engines[embedded].send_signal(signal.SIGSTOP)
        try:
            stories = [asyncio.create_task(tell_story()) for _ in range(10)]
            await until(lambda: llama in started, timeout_s=60)
            real_engines[llama].kill()
        finally:
            real_engines[embedded].send_signal(signal.SIGCONT)
        unstarted = len(stories) - len(started)
        told = await asyncio.gather(*stories)
        assert unstarted >= 4
        assert all(is_whole for engine, is_whole in told if engine == embedded)
        assert started.count(llama) <= 2, "no more than its slots held when it died"
