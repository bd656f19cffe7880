"""Where requests go: spreading, affinity, buckets, context lengths and adapters."""

import asyncio
import json
from collections import Counter
from typing import get_args

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support.mock_engine import MockEngine, until
from tests.support.rig import reported, serving
from tidegate.core.settings import PolicyName

COMPLETIONS = "/v1/completions"


def running(engines):
    return [engine.running for engine in engines]


@pytest.mark.parametrize("reports", ["frozen", "missing", "malformed"])
async def test_without_true_reports_a_burst_spreads_and_fills_every_engine_to_its_cap(reports):
    engines = [MockEngine(reports=reports) for _ in range(3)]
    async with serving(*engines, flags="--max-inflight-requests 20") as gateway:
        for policy in get_args(PolicyName):
            await gateway.reload({"policy": policy})
            for engine in engines:
                engine.hold()
            burst = [gateway.ask(f"prompt {number}") for number in range(30)]
            await until(lambda: sum(running(engines)) == 30)
            if policy != "random":
                assert max(running(engines)) <= 14, policy
            burst += [gateway.ask() for _ in range(31)]
            await until(lambda: running(engines) == [20, 20, 20])
            await gateway.until_metric("requests_waiting", 1)
            for engine in engines:
                engine.release()
            assert {answer.status for answer in await asyncio.gather(*burst)} == {200}
        assert [engine.peak for engine in engines] == [20, 20, 20]
        assert ("is unknown" in gateway.log()) == (reports != "frozen")


@pytest.mark.parametrize("policy", ["session_aware", "cache_aware", "auto"])
async def test_conversations_spread_stay_spill_and_move_only_with_their_engine(policy):
    engines = [MockEngine() for _ in range(3)]

    def turn(name, number):
        text = f"conversation {name} ".ljust(8192, "x") + " and so on" * 20 * number
        return gateway.ask(text, headers={"x-session-id": f"session-{name}"})

    async def homes_at(number):
        await reported(*alive)
        return [(await turn(name, number)).engine for name in range(30)]

    alive = list(engines)
    async with serving(*engines, flags=f"--policy {policy} --max-inflight-requests 1") as gateway:
        homes = await homes_at(0)
        assert set(homes) == {engine.url for engine in engines}, "unrelated prompts spread, even serially"
        assert await homes_at(1) == homes
        home = next(engine for engine in engines if engine.url == homes[0])
        home.hold()
        occupant = turn(0, 2)
        await until(lambda: home.running)
        assert (await turn(0, 3)).engine in set(homes) - {home.url}
        home.release()
        await occupant
        alive.remove(home)
        await home.stop()
        await gateway.until_logged("gets no requests")
        later = await homes_at(4)
        assert home.url not in later
        assert all(after == before for before, after in zip(homes, later, strict=True) if before != home.url)


def bucket(name, engine, group=None, **fields):
    return {"id": name, "plain": {"worker_ids": [engine.url], **(group or {})}, **fields}


async def test_every_length_has_one_bucket_and_only_an_exact_misfit_gets_a_400():
    short, long = MockEngine(), MockEngine()

    def config():
        ranges = {"min_input_tokens": 101, "max_input_tokens": 1000, "max_context_tokens": 1200}
        return {"buckets": [bucket("long", long, **ranges), bucket("short", short, max_input_tokens=100)]}

    async with serving(short, long, config=config) as gateway:
        for tokens, engine in ((1, short), (100, short), (101, long), (1000, long)):
            assert (await gateway.ask([1] * tokens, COMPLETIONS, max_tokens=200)).engine == engine.url
        for tokens, max_tokens in ((1001, 1), (1000, 201)):
            answer = await gateway.ask([1] * tokens, COMPLETIONS, max_tokens=max_tokens)
            assert (answer.status, answer.reason) == (400, "no_bucket")
        assert (await gateway.ask("word " * 20_000)).engine == long.url, "an estimate never causes a 400"


async def test_a_full_bucket_passes_a_request_on_and_then_it_waits_for_either():
    small, large = MockEngine(), MockEngine()

    def config():
        own_cap = {"admission": {"max_inflight_requests": 1}, "policy": "round_robin"}
        return {"buckets": [bucket("any", large), bucket("small", small, own_cap, max_input_tokens=500)]}

    async with serving(small, large, flags="--max-inflight-requests 2", config=config) as gateway:
        await gateway.occupy(small, 1)
        await gateway.occupy(large, 2)
        too_long, fits_both = await gateway.enqueue("word " * 2000), await gateway.enqueue()
        small.release()
        assert (await fits_both).engine == small.url, "a waiter that cannot go yet blocks no other"
        large.release()
        assert (await too_long).engine == large.url


async def test_sgl_routers_bucket_file_and_slo_headers(tmp_path):
    cheap, prompt, fluent = engines = MockEngine(), MockEngine(), MockEngine()

    def config(order="slo_first"):
        buckets = [
            bucket("cheap", cheap, rank=0, ttft_ms=60_000, tokens_per_second=1),
            bucket("prompt", prompt, {"policy": "power_of_n"}, rank=1, ttft_ms=5000, tokens_per_second=1),
            bucket("fluent", fluent, rank=2, ttft_ms=60_000, tokens_per_second=50),
        ]
        (tmp_path / "b.json").write_text(
            json.dumps({"buckets": buckets, "ttft_slo": order, "tps_slo": order})
        )
        return {"bucket_config": str(tmp_path / "b.json")}

    async def chosen(name, value):
        answer = await gateway.ask(headers={name: value})
        return answer.engine or answer.status

    async with serving(*engines, config=config) as gateway:
        assert (await gateway.ask()).engine == cheap.url
        assert await chosen("x-sgl-ttft-slo-ms", "5000") == prompt.url
        assert await chosen("x-sgl-tps-slo", "20") == fluent.url
        assert [await chosen("x-sgl-tps-slo", bad) for bad in ("0", "-1", "nan", "fast")] == [400] * 4
        await gateway.reload(config("best_effort"))
        assert await chosen("x-sgl-ttft-slo-ms", "5000") == cheap.url
        await gateway.reload(config("disabled"))
        assert await chosen("x-sgl-tps-slo", "20") == cheap.url


async def test_length_is_of_decoded_text_is_calibrated_by_usage_and_ignores_an_images_bytes():
    short, long = MockEngine(bytes_per_token=1), MockEngine(bytes_per_token=1)

    def config():
        return {"buckets": [bucket("short", short, max_input_tokens=2000), bucket("long", long)]}

    async with serving(short, long, config=config) as gateway:
        image = [{"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 100_000}}]
        assert (await gateway.ask(image)).engine == short.url
        assert (await gateway.ask(image * 2)).engine == long.url
        short.bytes_per_token = 8
        assert (await gateway.ask("潮" * 2000)).engine == short.url, "6,000 bytes, though 12,000 as escapes"
        short.bytes_per_token = 1
        chosen = [(await gateway.ask("x" * 4000)).engine for _ in range(10)]
        assert (chosen[0], chosen[-1]) == (short.url, long.url)


async def test_a_long_prompt_goes_to_the_engine_whose_context_holds_it():
    small, large = MockEngine(context_tokens=512), MockEngine(context_tokens=4096)
    async with serving(small, large, flags="--policy round_robin") as gateway:
        assert {(await gateway.ask()).engine for _ in range(4)} == {small.url, large.url}
        for words in (1000, 1000, 50_000, 50_000):
            assert (await gateway.ask("word " * words)).engine == large.url


async def test_an_adapters_requests_go_where_it_is_listed_and_prefer_where_it_is_in_use():
    without, idle = MockEngine(), MockEngine(adapters=["sql"])
    holding = MockEngine(adapters=["sql"], active_adapters=["sql"])
    async with serving(without, idle, holding, flags="--max-inflight-requests 1") as gateway:
        chosen = Counter([(await gateway.ask(model="sql")).engine for _ in range(20)])
        assert chosen[holding.url] >= 18
        await gateway.occupy(holding, model="sql")
        assert (await gateway.ask(model="sql")).engine == idle.url
        assert not without.requests


async def test_a_tokenizer_makes_the_length_exact(tmp_path):
    one_token_a_word = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    one_token_a_word.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    one_token_a_word.save(str(tmp_path / "tokenizer.json"))
    template = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}bot"
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    config = {"buckets": [{"id": "only", "max_input_tokens": 10, "plain": {}}]}
    async with serving(MockEngine(), flags=f"--tokenizer-path {tmp_path}", config=config) as gateway:
        assert [(await gateway.ask("a " * words)).status for words in (8, 9)] == [200, 400]
        assert [(await gateway.ask("a " * words, COMPLETIONS)).status for words in (10, 11)] == [200, 400]
