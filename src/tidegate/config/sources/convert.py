"""Turns typed-in values into a schema's types.

msgspec checks each value. Tables are walked here, so that an error names its whole key and the nearest
valid spelling.
"""

import math
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec

from tidegate.config.errors import ConfigError, suggestion
from tidegate.config.sources.other_routers import SAME_VALUES, VALUE_ADVICE


def bare_type(annotation: Any) -> Any:
    """The type without its constraints and without `None`."""
    if get_origin(annotation) is Annotated:
        return bare_type(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return bare_type(next(member for member in get_args(annotation) if member is not NoneType))
    return annotation


def is_table(annotation: Any) -> bool:
    kind = bare_type(annotation)
    if get_origin(kind) in (list, tuple):
        return is_table(get_args(kind)[0])
    return get_origin(kind) is dict or (isinstance(kind, type) and issubclass(kind, msgspec.Struct))


def convert(value: Any, annotation: Any, where: str) -> Any:
    """`where` opens every error message: a flag, or a file and a key."""
    if isinstance(value, dict) and get_origin(annotation) in (Union, UnionType):  # a list, or a table by name
        annotation = next((each for each in get_args(annotation) if get_origin(each) is dict), annotation)
    kind = bare_type(annotation)
    if value is None and kind is not annotation:  # it may be optional
        return _convert_scalar(value, annotation, where)
    if (origin := get_origin(kind)) in (list, tuple):
        items = value if isinstance(value, list) else [value]
        return origin(convert(item, get_args(kind)[0], f"{where}[{n}]") for n, item in enumerate(items))
    if not is_table(kind):
        return _convert_scalar(value, annotation, where)
    if not isinstance(value, dict):
        raise ConfigError(f"{where}: expected a table of keys and values.")
    if origin is dict:
        return {str(key): convert(item, get_args(kind)[1], f"{where}.{key}") for key, item in value.items()}
    try:
        return kind(**convert_fields(value, kind, f"{where}."))
    except ValueError as error:  # its keys contradict each other
        raise ConfigError(f"{where}: {error}.") from None


def convert_fields(table: dict[Any, Any], schema: type[msgspec.Struct], prefix: str) -> dict[str, Any]:
    fields = {field.name: field for field in msgspec.structs.fields(schema)}
    for key in table:
        if key not in fields:
            raise ConfigError(f"{prefix}{key}: unknown key.{suggestion(str(key), fields)}")
    for name, field in fields.items():
        if field.required and name not in table:
            raise ConfigError(f"{prefix}{name}: this key is required.")
    return {key: convert(value, fields[key].type, prefix + key) for key, value in table.items()}


def _convert_scalar(value: Any, annotation: Any, where: str) -> Any:
    kind = bare_type(annotation)
    if get_origin(kind) is Literal and value is not None:
        return _choose(value, get_args(kind), where)
    try:
        converted = msgspec.convert(value, annotation, strict=False)
    except msgspec.ValidationError as error:
        hint = " Put it in quotes." if kind is str and isinstance(value, int | float) else ""
        raise ConfigError(f"{where}: {str(error).replace('Expected', 'expected')}.{hint}") from None
    if isinstance(converted, float) and not math.isfinite(converted):
        raise ConfigError(f"{where}: expected a finite number.")
    if converted == "":
        raise ConfigError(f"{where}: the value is empty. Give one, or leave the setting out.")
    return converted


def _choose(value: Any, choices: tuple[Any, ...], where: str) -> Any:
    typed = "off" if value is False else str(value)  # YAML reads a bare `off` as false
    spellings = {str(choice): choice for choice in choices}
    for spelling in (typed.lower(), SAME_VALUES.get(typed)):
        if spelling in spellings:
            return spellings[spelling]
    advised = VALUE_ADVICE.get(typed)
    hint = f" The nearest here is `{advised}`." if advised in spellings else suggestion(typed, spellings)
    raise ConfigError(f"{where}: `{typed}` is not one of {', '.join(spellings)}.{hint}")
