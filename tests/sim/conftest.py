import json
from typing import NamedTuple

import pytest

from tidegate.cli.main import main


class Output(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def tidegate(capsys):
    def run(*words):
        status = main([str(word) for word in words])
        return Output(status, *capsys.readouterr())

    return run


@pytest.fixture
def write_trace(tmp_path):
    """Makes Mooncake lines, evenly spaced. A field's value may be a function of the row's index."""

    def write(count, gap_ms, prompt=2000, output=40, **fields):
        fields = {
            "timestamp": lambda i: i * gap_ms,
            "input_length": prompt,
            "output_length": output,
            **fields,
        }
        rows = ({k: v(i) if callable(v) else v for k, v in fields.items()} for i in range(count))
        path = tmp_path / "trace.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    return write
