"""What a mock engine says about itself, in each dialect. A page is text, a JSON value or a status."""

OWNERS = {"llama-server": "llamacpp", "ollama": "library", "openai": "someone"}
LOAD_PATHS = ("/metrics", "/v1/loads", "/load")


def pages(engine):
    about = _PAGES[engine.dialect](engine, engine.reported_load())
    return {"/v1/models": _models(engine), **about, **engine.pages}


def _models(engine):
    card = {"object": "model", "owned_by": OWNERS.get(engine.dialect, engine.dialect)}
    tells_context = engine.dialect in ("vllm", "sglang", "tidegate")
    context = {"max_model_len": engine.context_tokens} if tells_context else {}
    data = [{"id": name, **card, **context} for name in engine.models]
    data += [
        {"id": name, **card, "parent": engine.models[0], "max_model_len": None} for name in engine.adapters
    ]
    return {"object": "list", "data": data}


def _rank_loads(engine, load):
    """Each rank that answers, with its part of the load."""
    answering = range(engine.ranks - (engine.reports == "partial"))
    return [
        (rank, {name: (amount + rank) // engine.ranks for name, amount in load.items()}) for rank in answering
    ]


def _vllm(engine, load):
    rank_tokens = engine.kv_capacity_tokens // engine.ranks
    lines = ["# HELP vllm:num_requests_running Number of requests in model execution batches."]
    for rank, part in _rank_loads(engine, load):
        labels = f'engine="{rank}",model_name="m"'
        lines += [
            f"vllm:num_requests_running{{{labels}}} {part['running']:.1f}",
            f"vllm:num_requests_waiting{{{labels}}} {part['waiting']:.1f}",
            f'vllm:num_requests_waiting_by_reason{{{labels},reason="capacity"}} {part["waiting"]:.1f}',
            f'vllm:engine_sleep_state{{{labels},sleep_state="awake"}} {1 - engine.is_asleep:.1f}',
            f'vllm:engine_sleep_state{{{labels},sleep_state="discard_all"}} {engine.is_asleep:.1f}',
            f"vllm:kv_cache_usage_perc{{{labels}}} {part['kv_tokens'] / rank_tokens}",
        ]
    cache = f'kv_cache_size_tokens="{rank_tokens}",num_gpu_blocks="{engine.kv_capacity_tokens // 16}"'
    lines += [
        f'vllm:cache_config_info{{block_size="16",engine="{n}",{cache}}} 1.0' for n in range(engine.ranks)
    ]
    for timestamp, names in ((1.7e9, "long-gone"), (1.8e9, ",".join(engine.active_adapters))):
        labels = f'max_lora="4",running_lora_adapters="{names}",waiting_lora_adapters=""'
        lines.append(f"vllm:lora_requests_info{{{labels}}} {timestamp}")
    return {"/health": "", "/version": {"version": "0.35.0"}, "/metrics": "\n".join(lines) + "\n"}


def _sglang(engine, load):
    loads = [
        {
            "dp_rank": rank,
            "num_running_reqs": part["running"],
            "num_waiting_reqs": part["waiting"],
            "num_used_tokens": part["kv_tokens"],
            "num_waiting_uncached_tokens": part["pending_prefill_tokens"],
            "max_running_requests": engine.max_num_seqs // engine.ranks,
            "max_total_num_tokens": engine.kv_capacity_tokens // engine.ranks,
        }
        for rank, part in _rank_loads(engine, load)
    ]
    mode = "null" if engine.role == "plain" else engine.role
    return {
        "/ready": "",
        "/v1/loads": {"loads": loads},
        "/server_info": {"dp_size": engine.ranks, "disaggregation_mode": mode, **engine.server_info},
        "/api/version": {"version": "0.0.0"},
    }


def _llama_server(engine, load):
    lines = [
        f"llamacpp:requests_processing {load['running']}",
        f"llamacpp:requests_deferred {load['waiting']}",
    ]
    settings = {"n_ctx": engine.context_tokens}
    return {
        "/health": {"status": "ok"},
        "/props": {"total_slots": engine.max_num_seqs, "default_generation_settings": settings},
        "/metrics": "\n".join(lines[: 1 if engine.reports == "partial" else 2]) + "\n",
    }


def _ollama(engine, load):
    loaded = [{"name": name, "context_length": engine.context_tokens} for name in engine.models[:1]]
    return {
        "/": "Ollama is running",
        "/api/version": {"version": "0.33.0"},
        "/api/ps": {"models": loaded},
        "/api/tags": {
            "models": [{"name": name, "model": name, "digest": "0" * 64} for name in engine.models]
        },
    }


def _embedded(engine, load):
    capacity = {"kv_capacity_tokens": engine.kv_capacity_tokens, "max_num_seqs": engine.max_num_seqs}
    whole = {**load, **capacity, "active_adapters": engine.active_adapters}
    return {"/health": "", "/load": capacity if engine.reports == "partial" else whole}


_PAGES = {
    "vllm": _vllm,
    "sglang": _sglang,
    "llama-server": _llama_server,
    "ollama": _ollama,
    "tidegate": _embedded,
    "openai": lambda engine, load: {},
}
