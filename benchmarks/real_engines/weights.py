"""The test model, cut down until one core gives a few hundred answers in a run.

Its answers are nonsense, but the engines do with it all that they do with any model.
"""

import tempfile
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from benchmarks.real_engines.programs import output_of
from tests.support.gguf import gguf_path

QUANTIZATION = "Q8_0"
"""With conda-forge's llama-server it decodes faster than 32, 16 or 4 bits."""
VOCABULARY_TOKENS = 4096
"""The output layer for all 49,152 costs as much as eight other layers."""


def cut_weights(layers: int) -> Path:
    """Made on the first call, and kept in the user's cache folder."""
    whole = gguf_path("f32")
    path = whole.with_stem(f"{whole.stem.removesuffix('-f32')}-{layers}x{VOCABULARY_TOKENS}-{QUANTIZATION}")
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            cut, quantized = Path(folder, "cut.gguf"), Path(folder, "quantized.gguf")
            _write_cut(gguf.GGUFReader(whole), cut, layers)
            output_of("llama-quantize", "--pure", cut, quantized, QUANTIZATION)
            quantized.replace(path)
    return path


def _write_cut(whole: gguf.GGUFReader, path: Path, layers: int) -> None:
    tokens = whole.fields["tokenizer.ggml.tokens"].contents(slice(VOCABULARY_TOKENS))
    writer = gguf.GGUFWriter(path, "llama")
    _add_metadata(writer, whole, layers, tokens)
    for tensor in whole.tensors:
        if tensor.name == "token_embd.weight":
            embeddings = tensor.data[:VOCABULARY_TOKENS]
            writer.add_tensor(tensor.name, embeddings)
            writer.add_tensor("output.weight", _output_layer_of_words(embeddings, tokens))
        elif not tensor.name.startswith("blk.") or int(tensor.name.split(".")[1]) < layers:
            writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_metadata(writer: gguf.GGUFWriter, whole: gguf.GGUFReader, layers: int, tokens: list[str]) -> None:
    kept = set(tokens)
    merges = whole.fields["tokenizer.ggml.merges"].contents()
    changed = {
        "llama.block_count": layers,
        "llama.vocab_size": len(tokens),
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": whole.fields["tokenizer.ggml.token_type"].contents(slice(len(tokens))),
        "tokenizer.ggml.merges": [merge for merge in merges if merge.replace(" ", "") in kept],
    }
    for name, field in whole.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":  # the writer adds these
            writer.add_key_value(name, changed.get(name) or field.contents(), field.types[0])


def _output_layer_of_words(embeddings: NDArray[np.float32], tokens: list[str]) -> NDArray[np.float32]:
    """Any token but a word gets the mean score, and is never drawn.

    Ollama cannot be told to ignore the end of an answer, and each front must get the same work.
    """
    is_word = np.array(
        [token.startswith("Ġ") and token[1:].isascii() and token[1:].isalpha() for token in tokens]
    )
    return np.where(is_word[:, None], embeddings, embeddings[is_word].mean(axis=0))
