"""The MODEL argument that `serve` and `engine` share."""

import os
import re
from argparse import SUPPRESS, ArgumentParser
from importlib.util import find_spec

from tidegate.config.errors import ConfigError

_HUGGING_FACE_NAMES = {
    "llama": "meta-llama/Llama-3.1-8B-Instruct",
    "mistral": "mistralai/Mistral-7B-Instruct-v0.3",
    "qwen2": "Qwen/Qwen2.5-7B-Instruct",
    "qwen": "Qwen/Qwen3-0.6B",
    "smollm": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
# A name with a tag, which Hugging Face never has, or the bare name of a family.
_OLLAMA_NAME = re.compile(
    rf"\w[\w./-]*:[\w.-]+|({'|'.join(_HUGGING_FACE_NAMES)}|gemma|phi|deepseek|mixtral|tinyllama)[a-z\d.-]*"
)


def add_model_argument(parser: ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", default=SUPPRESS, metavar="MODEL", help="The same as --model.")


def require_runnable(model: str) -> None:
    if not os.path.isdir(os.path.expanduser(model)):
        _refuse_other_engines_names(model)
    missing = [name for name in ("torch", "transformers") if find_spec(name) is None]
    if missing:
        raise ConfigError(
            f"Running a model needs {' and '.join(missing)}. In a clone of Tidegate, run: "
            'pip install ".[engine]"'
        )


def _refuse_other_engines_names(model: str) -> None:
    examples = (name for family, name in _HUGGING_FACE_NAMES.items() if model.startswith(family))
    instead = f"Give a folder or a Hugging Face name, such as {next(examples, _HUGGING_FACE_NAMES['qwen'])}."
    if model.lower().endswith(".gguf"):
        raise ConfigError(
            f"`{model}` is a GGUF file, and the embedded engine reads safetensors. {instead} "
            "Or run it in llama-server, and give that URL to `tidegate serve --worker-urls`."
        )
    if _OLLAMA_NAME.fullmatch(model):
        raise ConfigError(
            f"`{model}` is no folder, and looks like a name of Ollama's. {instead} "
            "Or put Tidegate in front of Ollama: `tidegate serve --worker-urls http://127.0.0.1:11434`."
        )
