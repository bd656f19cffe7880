"""A command line made for vLLM or Ollama either works, or is told what to change."""

from pathlib import Path

import pytest

from tests.config.support import serve_config
from tidegate.cli.model import require_runnable


@pytest.mark.parametrize("command", ["serve", "engine"])
@pytest.mark.parametrize(
    ("words", "hint"),
    [
        ("a/b --gpu-memory-utilization 0.9", "--kv-cache-memory-bytes"),
        ("a/b --tensor-parallel-size=2", "one device"),
        ("-tp 2 a/b", "one device"),
        ("a/b --trust-remote-code", "Leave it out"),
        ("a/b --tool-call-parser pythonic", "hermes, llama3_json, mistral"),
        ("a/b --reasoning-parser deepseek_r1", "nearest here is `qwen3`"),
        ("llama3.1:8b", "meta-llama/Llama-3.1-8B-Instruct"),
        ("qwen3", "--worker-urls http://127.0.0.1:11434"),
        ("hf.co/someone/model-GGUF:Q4_K_M", "Ollama"),
        ("./model.gguf", "llama-server"),
    ],
)
def test_what_does_not_apply_gets_a_hint(tidegate, command, words, hint):
    output = tidegate(command, *words.split())
    assert output.status == 2
    assert hint in output.err


def test_vllms_flags_for_tools_are_taken():
    config = serve_config("a/b --enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3")
    assert (config.tool_call_parser, config.reasoning_parser) == ("hermes", "qwen3")


def test_a_folder_may_have_any_name():
    Path("llama3.1:8b").mkdir()
    require_runnable("llama3.1:8b")
