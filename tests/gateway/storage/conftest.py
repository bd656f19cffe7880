import asyncio
import json

import openai
import pytest

from tests.support.messages import CHAT, chat_body
from tests.support.mock_engine import until


class Client(openai.AsyncOpenAI):
    """The official client, with the steps that every test of a batch takes."""

    async def upload(self, data, **options):
        return await self.files.create(file=("input.jsonl", data), purpose="batch", **options)

    async def submit(self, bodies, endpoint=CHAT, window="24h", **options):
        """Each line's id is its index. A number stands for so many chats."""
        if isinstance(bodies, int):
            bodies = [chat_body(f"line {index}") for index in range(bodies)]
        lines = (
            {"custom_id": str(n), "method": "POST", "url": endpoint, "body": b} for n, b in enumerate(bodies)
        )
        file = await self.upload("\n".join(map(json.dumps, lines)).encode())
        return await self.batches.create(
            input_file_id=file.id, endpoint=endpoint, completion_window=window, **options
        )

    async def until(self, batch, condition):
        async def holds():
            await asyncio.sleep(0.05)
            return condition(now := await self.batches.retrieve(batch.id)) and now

        return await until(holds, timeout_s=60)

    async def ended(self, batch):
        return await self.until(
            batch, lambda now: now.status in ("completed", "failed", "expired", "cancelled")
        )

    async def lines_of(self, file_id):
        text = (await self.files.content(file_id)).text if file_id else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]


@pytest.fixture
def connect(stack):
    def client_of(gateway, key="none", **options):
        client = Client(base_url=f"{gateway.url}/v1", api_key=key, max_retries=0, **options)
        stack.push_async_callback(client.close)
        return client

    return client_of
