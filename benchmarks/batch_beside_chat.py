"""5,000 batch calls at once from the `openai` client, and one very long prompt, beside steady chat.

    python -m benchmarks.batch_beside_chat [--url URL]

Without a URL it starts a gateway with targets of 2 s and 100 ms before two stub engines of 64 slots.
The batch client has a process of its own, since its 5,000 calls would delay the chat's clock.
"""

import argparse
import asyncio
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import openai

from benchmarks.rig import StubEngine, report
from tests.support.processes import running

TTFT_S, TPOT_S = 2.0, 0.1
BATCH_CALLS, CHATS_PER_S, LIMIT_S = 5000, 5, 240
ANSWER = {"model": "m", "max_tokens": 32, "extra_body": {"gap_s": 0.02}}


def client_of(url):
    return openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, timeout=LIMIT_S)


def messages(number, tokens):
    return [{"role": "user", "content": f"{number} " + "ebb " * tokens}]


async def send_batch(url):
    # Many clients, as one keeps at most 1,000 connections and is slow with that many.
    clients = [client_of(url) for _ in range(50)]
    calls = (
        clients[number % len(clients)].chat.completions.create(
            messages=messages(number, 500), extra_headers={"x-tidegate-class": "batch"}, **ANSWER
        )
        for number in range(BATCH_CALLS)
    )
    return sum(
        not isinstance(result, Exception) for result in await asyncio.gather(*calls, return_exceptions=True)
    )


def run_batch(url):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    return asyncio.run(send_batch(url))


async def chat(client, number, tokens=500):
    """The time to the first token and between the others, or None if it was refused."""
    sent_s = time.monotonic()
    try:
        stream = await client.chat.completions.create(
            messages=messages(number, tokens), stream=True, **ANSWER
        )
        times_s = [time.monotonic() async for _ in stream]
    except openai.APIError:
        return None
    return times_s[0] - sent_s, (times_s[-1] - times_s[0]) / (len(times_s) - 1)


async def measure(url):
    with ProcessPoolExecutor(1) as process:
        batch, client, chats = process.submit(run_batch, url), client_of(url), []
        while not batch.done():
            chats.append(asyncio.create_task(chat(client, -len(chats))))
            if len(chats) == 15 * CHATS_PER_S:
                long = asyncio.create_task(chat(client, "long", 100_000))
            await asyncio.sleep(1 / CHATS_PER_S)
        results, long_result = await asyncio.gather(*chats), await long
    in_time = sum(result is not None and result[0] <= TTFT_S and result[1] <= TPOT_S for result in results)
    figures = {"batch calls finished": batch.result(), "chats in time": f"{in_time} of {len(results)}"}
    checks = {
        "every batch call finished": batch.result() == BATCH_CALLS,
        "99% of chats were in time": in_time >= 0.99 * len(results),
        "the 100,000-token prompt was served": long_result is not None,
    }
    return figures, checks


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", help="a gateway that already runs, with a model named m")
    url = parser.parse_args().url
    with ExitStack() as stack:
        if url is None:
            urls = [stack.enter_context(StubEngine(64)).url for _ in range(2)]
            targets = ("--ttft-slo-ms", TTFT_S * 1000, "--tpot-slo-ms", TPOT_S * 1000)
            url = stack.enter_context(running("serve", "--worker-urls", *urls, *targets)).url
        outcome = asyncio.run(measure(url))
    report(*outcome)


if __name__ == "__main__":
    main()
