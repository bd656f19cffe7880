"""Observes the public surface from outside, as one-line facts. `public/` holds those of release 0.1.0."""

import contextlib
import inspect
import io
import json
import re
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

import tidegate
from tests.support.messages import BODIES, CHAT, bearer, chat_body
from tests.support.mock_engine import MockEngine, until
from tests.support.processes import running
from tests.support.rig import ADMIN_KEY, started
from tidegate.cli.main import main

PUBLIC, STORED = Path(__file__).with_name("public"), Path(__file__).with_name("stored")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRACEPARENT = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"
FIXED_LABELS = ("reason", "outcome", "class", "side", "limit")  # their values are names, not data
INCIDENTAL_HEADERS = {"content-length", "transfer-encoding", "connection", "date", "server"}


def recorded(name):
    return (PUBLIC / f"{name}.txt").read_text().splitlines()


def output_of(*words):
    """What a command prints. It must succeed."""
    out = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)
    with contextlib.redirect_stdout(out):
        try:
            status = main([str(word) for word in words])
        except SystemExit as exit:
            status = exit.code
    assert status == 0, words
    return out.buffer.getvalue().decode()


def json_of(*words):
    return json.loads(output_of(*words, "--json"))


def key_paths(prefix, value):
    """Every key of a JSON value, as `prefix.key[].key`."""
    if isinstance(value, list):
        return {path for item in value for path in key_paths(f"{prefix}[]", item)}
    if isinstance(value, dict):
        nested = (key_paths(f"{prefix}.{key}", item) for key, item in value.items())
        return {f"{prefix}.{key}" for key in value}.union(*nested)
    return set()


def metric_facts(page):
    facts = set()
    for family in text_string_to_metric_families(page):
        if family.name.startswith("tidegate_"):
            facts.add(f"{family.name} is a {family.type}")
            for sample in family.samples:
                for label, value in sample.labels.items():
                    facts.add(f"{sample.name} has {label}" + (f"={value}" if label in FIXED_LABELS else ""))
    return facts


def header_facts(prefix, headers):
    return {f"{prefix} has {name}" for name in set(map(str.lower, headers)) - INCIDENTAL_HEADERS}


def commands():
    """Each command's arguments, flags and choices, from its help."""
    overview = output_of("--help")
    facts = {f"tidegate {flag}" for flag in re.findall(r"--[\w-]+", overview)}
    for command in re.findall(r"^  (\w+)", overview.partition("commands:")[2], re.MULTILINE):
        page = output_of(command, "--help").partition("\n\n")[2]
        facts |= {f"{command} {name}" for name in re.findall(r"^  ([A-Z]+)(?:  |$)", page, re.MULTILINE)}
        for entry in re.findall(r"^  (-\S.*?)(?:  |$)", page, re.MULTILINE):
            choices = re.search(r" \{?([a-z\d][a-z\d_|,-]*)\}?$", entry)
            for flag in re.findall(r"--[\w-]+", entry):
                facts.add(f"{command} {flag}")
                if "..." in entry:
                    facts.add(f"{command} {flag} takes several values")
                if choices:
                    facts |= {f"{command} {flag} {choice}" for choice in re.split("[|,]", choices[1])}
    return facts


def python_names():
    """The fields, methods and arguments of what `import tidegate` gives."""
    facts = set()

    def add_arguments(name, function):
        for place, argument in enumerate(inspect.signature(function).parameters.values()):
            if argument.kind in (argument.POSITIONAL_OR_KEYWORD, argument.KEYWORD_ONLY):
                facts.add(f"{name} takes {argument.name}")
            if argument.kind is argument.POSITIONAL_OR_KEYWORD:
                facts.add(f"{name} takes {argument.name} in place {place}")
            if argument.default is not argument.empty:
                facts.add(f"{name} defaults {argument.name} to {argument.default!r}")

    for name in tidegate.__all__:
        public = getattr(tidegate, name)
        add_arguments(name, public)
        for member, value in inspect.getmembers(public):
            if not member.startswith("_"):
                facts.add(f"{name}.{member}")
                if callable(value):
                    add_arguments(f"{name}.{member}", value)
    return facts


def reports(folder, engine_url):
    """The keys that the commands print. It blocks, so the engine needs another thread."""
    trace = folder / "trace.jsonl"
    rows = ({"timestamp": 10 * n, "input_length": 200, "output_length": 4} for n in range(8))
    trace.write_text("".join(json.dumps(row) + "\n" for row in rows))
    refusing = ("--max-inflight-requests", 1, "--max-waiting-queue-length", 0)
    values = {
        "simulate": json_of("simulate", trace, *refusing, "--compare", "no-limit", "--sweep", 2),
        "plan": json_of("plan", trace, "--ttft-slo-ms", 60_000),
        "replay": json_of("replay", trace, "--url", engine_url),
    }
    # The endings' names depend on how each run went.
    return {path for name in values for path in key_paths(name, values[name]) if ".endings." not in path}


async def routes(calls):
    """The status of each `METHOD PATH`, called in order with a valid key and body."""
    async with (
        MockEngine(pages={"/api/tags": {"models": []}}) as engine,
        MockEngine() as spare,
        started("--worker-urls", engine.url, "--admin-key", ADMIN_KEY) as gateway,
    ):
        response_id = (await gateway.ask(path="/v1/responses")).json["id"]
        lines = []
        for method, path in calls:
            body = {"model": "m", **BODIES.get(path, BODIES[CHAT])("Hello")}
            body = {"url": spare.url} if path.startswith("/admin") else body
            target = path.replace("ID", response_id).replace("URL", spare.url)
            answer = await gateway.admin(method, target, json=body if method == "POST" else None)
            lines.append(f"{method} {path} {answer.status}")
        return lines


async def gateway_outputs(folder, store_url):
    """The metrics, JSON keys and response headers of a gateway that has answered, refused and queued."""
    log = folder / "written.jsonl"
    config = {
        "admin_key": ADMIN_KEY,
        "shared_state": store_url,
        "request_log": str(log),
        "max_inflight_requests": 1,
        "max_waiting_queue_length": 1,
        "tpot_slo_ms": 60_000,
        **{f"max_{load}": 10**5 for load in ("running_requests", "waiting_requests", "kv_tokens")},
        "max_pending_prefill_tokens": 10**5,
        "probe_interval_secs": 0.02,
    }
    async with (
        MockEngine("tidegate", words=[" a"] * 40, token_gap_s=0.005) as engine,
        started("--worker-urls", engine.url, config=config) as gateway,
    ):
        headers = {"x-tenant-id": "a", "traceparent": TRACEPARENT}

        async def has_learned_its_speed():
            assert (await gateway.ask(headers=headers, stream=True)).is_whole_stream
            return await gateway.metric("engine_decode_tokens_per_second")

        async def status_with_the_refusal():
            status = (await gateway.admin("GET", "/status.json")).json
            return status["history"][-1]["refusals"] and status["demand"] and status

        await until(has_learned_its_speed)
        answers = {"an answer": await gateway.ask(), "a stream": await gateway.ask(stream=True)}
        await gateway.occupy(engine, headers=headers)
        await gateway.enqueue(headers=headers)
        answers["a refusal"] = await gateway.ask(headers=headers)
        values = {"/status.json": await until(status_with_the_refusal)}
        for path in ("/status", "/status.json", "/metrics"):
            answers[path] = await gateway.get(path, bearer(ADMIN_KEY))
        for path in ("/admin/engines", "/v1/models", "/health", "/ready"):
            values[path] = (await gateway.admin("GET", path)).json
        values["refusal"] = answers["a refusal"].json
        values["anthropic_refusal"] = (await gateway.ask(path="/v1/messages", headers=headers)).json
        await until(
            lambda: any("reason" in line for line in gateway.access_log()) and "\n" in log.read_text()
        )
        values["access_log"] = gateway.access_log()
        values["request_log"] = json.loads(log.read_text().partition("\n")[0])
    return {
        "metrics": metric_facts(answers["/metrics"].text),
        # Tenant "a" shows the keys of a tenant. The others' names are incidental.
        "json_keys": {p for name in values for p in key_paths(name, values[name]) if "127.0.0.1" not in p},
        "response_headers": {fact for name in answers for fact in header_facts(name, answers[name].headers)},
    }


def embedded_engine():
    """The routes, JSON keys and metrics of `tidegate engine`."""
    bodies = {
        CHAT: chat_body(max_tokens=1),
        "/v1/completions": {"model": "m", "prompt": "Hi", "max_tokens": 1},
    }
    bodies |= {"/tokenize": {"prompt": "Hi"}, "/v1/models": None, "/health": None, "/load": None}
    flags = ("--served-model-name", "m", "--max-model-len", 128, "--kv-cache-memory-bytes", 2**25)
    facts = set()
    with running("engine", MODEL, *flags, wait_for="/health") as server:
        for path, body in bodies.items():
            status, headers, answer = server.call(path, body, {"x-request-id": "mine"})
            facts |= {f"{path} answers {status}"} | header_facts(path, headers)
            facts |= key_paths(path, json.loads(answer or "null"))
        return facts | metric_facts(server.call("/metrics")[2].decode())
