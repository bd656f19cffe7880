"""Tiny random models, and engines that run in the test's own event loop."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp
import torch
from aiohttp.test_utils import TestServer
from openai import AsyncOpenAI
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from tidegate.config.options import EngineConfig
from tidegate.engine.api.routes import make_app
from tidegate.engine.engine import Engine
from tidegate.engine.model.loader import load_model

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELLO = [{"role": "user", "content": "Hello!"}]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'bot:' if add_generation_prompt }}"
)


def byte_tokenizer():
    """One token for each byte, and an end-of-text token."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({piece: number for number, piece in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|endoftext|>", chat_template=TEMPLATE
    )


def save_tiny_model(folder, model_type="llama", **changes):
    settings = {
        "vocab_size": 257,
        "eos_token_id": 256,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 32768,
    }
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings | changes)).eval()
    for name, weight in model.named_parameters():  # biases and norms too, which start as 0 and 1
        torch.nn.init.normal_(weight, mean="norm" in name, std=0.2)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return model


def load(model, **options):
    return load_model(EngineConfig(model=str(model), served_model_name="base", device="cpu", **options))


@dataclass
class Served:
    engine: Engine
    stepping: asyncio.Task
    http: aiohttp.ClientSession
    client: AsyncOpenAI

    async def get(self, path):
        async with self.http.get(path) as response:
            return await response.json()

    async def metrics(self):
        async with self.http.get("/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        return {
            ":".join([s.name, *s.labels.values()]): s.value for family in families for s in family.samples
        }

    async def until_load(self, **expected):
        async with asyncio.timeout(30):
            while not expected.items() <= (await self.get("/load")).items():
                await asyncio.sleep(0.01)

    def chat(self, messages=HELLO, model="base", max_tokens=8, extra=None, **options):
        extra = {"ignore_eos": True} | (extra or {})
        return self.client.chat.completions.create(
            model=model, messages=messages, max_tokens=max_tokens, extra_body=extra, **options
        )

    def complete(self, prompt, model="base", extra=None, **options):
        extra = {"ignore_eos": True} | (extra or {})
        return self.client.completions.create(model=model, prompt=prompt, extra_body=extra, **options)


@asynccontextmanager
async def serve(model, queue_timeout_s=None, max_body_bytes=2**22):
    with ThreadPoolExecutor(1) as model_thread:
        engine = Engine(model, model_thread, queue_timeout_s)
        stepping = asyncio.create_task(engine.run())
        async with (
            TestServer(make_app(engine, max_body_bytes)) as server,
            aiohttp.ClientSession(server.make_url("/")) as http,
            AsyncOpenAI(base_url=str(server.make_url("/v1")), api_key="none", max_retries=0) as client,
        ):
            try:
                yield Served(engine, stepping, http, client)
            finally:
                stepping.cancel()
