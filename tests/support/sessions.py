"""Small files of sessions."""

import json


def session(turns=4, first=6400, growth=640, think_s=1.0, output=10, **fields):
    """A history that only grows."""
    lengths = (first + growth * number for number in range(turns))
    return {
        "id": "s",
        **fields,
        "turns": [
            {
                "think_s": think_s,
                "input_length": length,
                "output_length": output,
                "tool_call": True,
                "hash_runs": [[1, length // 64]],
            }
            for length in lengths
        ],
    }


def write_lines(folder, *objects):
    path = folder / "sessions.jsonl"
    path.write_text("".join(json.dumps(each) + "\n" for each in objects))
    return path
