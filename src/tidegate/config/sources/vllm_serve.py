"""What to do about the flags of `vllm serve` that the embedded engine does not have."""

_FLAGS_BY_ADVICE = {
    "The embedded engine uses one device. Run one `tidegate engine --device cuda:N` on each, "
    "and give their URLs to --worker-urls.": (
        "--tensor-parallel-size -tp --pipeline-parallel-size -pp --data-parallel-size -dp "
        "--enable-expert-parallel --distributed-executor-backend"
    ),
    "Size the KV cache with --kv-cache-memory-bytes.": "--gpu-memory-utilization --num-gpu-blocks-override",
    "Leave it out: the weights and the KV cache stay on one device.": "--swap-space --cpu-offload-gb",
    "The embedded engine reads unquantized safetensors; --dtype sets their type.": (
        "--quantization -q --load-format --kv-cache-dtype"
    ),
    "Leave it out: no code from a model's repository is run.": "--trust-remote-code",
    "Leave it out: --lora-modules is enough, for any number and rank of adapters.": (
        "--enable-lora --max-loras --max-lora-rank --max-cpu-loras"
    ),
    "Leave it out: prompts always go in chunks of --max-num-batched-tokens.": "--enable-chunked-prefill",
    "Leave it out: `response_format` needs no setting.": (
        "--guided-decoding-backend --structured-outputs-config"
    ),
    "Use --reasoning-parser alone.": "--enable-reasoning",
    "The model's own files are used. To change one, copy the model to a folder and give that as MODEL.": (
        "--chat-template --tokenizer --tokenizer-mode --hf-overrides --rope-scaling --config-format"
    ),
    "Download it with `hf download`, and give the folder as MODEL.": "--revision --tokenizer-revision",
    "Set HF_HOME in the environment.": "--download-dir",
    "Set HF_TOKEN in the environment.": "--hf-token",
    "Send sampling fields, `seed` and `chat_template_kwargs` with each request.": (
        "--seed --generation-config --override-generation-config --default-chat-template-kwargs"
    ),
    "Use --log-level.": (
        "--uvicorn-log-level --disable-log-requests --enable-log-requests --disable-log-stats"
    ),
    "`tidegate serve MODEL` has it; the engine alone does not.": "--api-key --ssl-certfile --ssl-keyfile",
    "Use --cors-origins, with `tidegate serve`.": "--allowed-origins",
    "Leave it out: the embedded engine has no such setting.": (
        "--compilation-config --block-size --async-scheduling --attention-backend "
        "--max-logprobs --enable-prompt-tokens-details --disable-custom-all-reduce"
    ),
    "The embedded engine cannot do that. Run vLLM itself, and give its URL to --worker-urls.": (
        "--speculative-config --kv-transfer-config --limit-mm-per-prompt --task --runner --tool-parser-plugin"
    ),
}
ENGINE_FLAG_ADVICE = {flag: advice for advice, flags in _FLAGS_BY_ADVICE.items() for flag in flags.split()}
