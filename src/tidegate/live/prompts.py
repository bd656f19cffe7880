"""Makes up a prompt for a trace's row: of the row's length, and with the prefixes that it shares."""

import secrets
from hashlib import shake_128
from itertools import cycle, islice
from random import Random

from tidegate.sim.traces.rows import Row

# With a space before it, each is four bytes, and one token in the common vocabularies.
_THREE_LETTERS = (
    "the and for are but not you all any can had her was one our out day get has him his how man new now old "
    "see two way who boy did its let put say she too use air art big car cut end eye far few fun job key law"
)
WORDS = _THREE_LETTERS.split()
_WORD_BY_BYTE = list(islice(cycle(WORDS), 256))


class PromptWriter:
    """Owns the random state of one replay's prompts. The same block always gives the same words."""

    def __init__(self) -> None:
        self.template_tokens = 0  # what the server adds to every prompt
        self._salt = secrets.token_hex(8)  # so that a replay never hits an earlier replay's cache
        self._unshared = Random()

    def text(self, row: Row) -> str:
        tokens = max(1, row.prompt_tokens - self.template_tokens)
        picks = bytearray()  # a byte for each word, since a long history is written anew for every turn
        for index, block in enumerate(row.blocks, start=1):
            if len(picks) >= tokens:
                break
            count = min(int(index * row.block_tokens), tokens) - len(picks)
            picks += shake_128(f"{self._salt} {block}".encode()).digest(count)
        picks += self._unshared.randbytes(tokens - len(picks))
        return " ".join([_WORD_BY_BYTE[pick] for pick in picks])
