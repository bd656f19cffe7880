"""Reads a TOML, YAML or JSON file into plain values."""

import json
import tomllib
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tidegate.config.errors import ConfigError


def read_text(path: str) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: the file is not UTF-8 text. Save it as UTF-8.") from None


def read_table(path: str) -> dict[str, Any]:
    parse = _PARSERS.get(Path(path).suffix.lower())
    if parse is None:
        raise ConfigError(f"{path}: the name must end in one of {', '.join(_PARSERS)}.")
    try:
        table = parse(read_text(path))
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: {error}.") from None
    if table is None:
        return {}
    if not isinstance(table, dict):
        raise ConfigError(f"{path}: expected keys with values at the top of the file.")
    return table


def _refuse_repeats(keys: Iterable[str]) -> None:
    """JSON and YAML parsers would silently keep the last."""
    for key, count in Counter(keys).items():
        if count > 1:
            raise ValueError(f"the key `{key}` is given twice")


def _parse_json(text: str) -> Any:
    def table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        _refuse_repeats(key for key, _ in pairs)
        return dict(pairs)

    return json.loads(text, object_pairs_hook=table)


def _parse_yaml(text: str) -> Any:
    import yaml  # only those who use it pay its memory

    class Loader(yaml.SafeLoader):
        def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
            node = super().compose_mapping_node(anchor)
            _refuse_repeats(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
            return node

    try:
        return yaml.load(text, Loader)
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a key
        line = f" (at line {error.problem_mark.line + 1})" if error.problem_mark else ""
        raise ValueError(f"{error.problem}{line}") from None
    except yaml.YAMLError:
        raise ValueError("the file holds control characters. Save it as UTF-8") from None


_PARSERS: dict[str, Callable[[str], Any]] = {
    ".toml": tomllib.loads,
    ".yaml": _parse_yaml,
    ".yml": _parse_yaml,
    ".json": _parse_json,
}
