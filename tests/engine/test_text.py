import random

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.engine.support import byte_tokenizer
from tidegate.engine.tokenizer import TextStream, Tokenizer


def piece_tokenizer():
    """As Mistral's: a word's space is part of its token, and unknown characters are spelled in bytes."""
    pieces = ["▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Backend(
        models.BPE({piece: at for at, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    )
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.fixture(params=[byte_tokenizer, piece_tokenizer])
def tokenizer(request):
    return Tokenizer(request.param(), max_model_len=1000)


def test_a_stream_is_the_text_up_to_its_first_stop(tokenizer):
    rng = random.Random(0)
    for _ in range(500):
        prompt, text = ("".join(rng.choices("ab é語🌊", k=rng.randint(1, 20))) for _ in range(2))
        stops = ["".join(rng.choices("ab é語🌊", k=2)) for _ in range(rng.randint(0, 3))]
        preceding = tokenizer.encode(f"b{prompt}b", False)
        stream, sent = TextStream(tokenizer, preceding, stops), ""
        for token_id in tokenizer.encode(f"b{prompt}b{text}", False)[len(preceding) :]:
            sent += stream.add(token_id)
            if stream.has_stopped:
                break
        found = [text.index(stop) for stop in stops if stop in text]
        assert (sent + stream.flush(), stream.has_stopped) == (text[: min(found, default=None)], bool(found))


def test_token_bytes_spell_the_text(tokenizer):
    text = "b a\n\xad\xa0é語🌊"
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text, False))).decode().lstrip() == text
