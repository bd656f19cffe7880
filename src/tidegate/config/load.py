"""Merges a file, the environment and flags into one checked configuration. The later source wins."""

import os
from argparse import Namespace
from typing import Any, TypeVar

from msgspec import Struct, structs

from tidegate.config.checks import check_model_options, check_serve
from tidegate.config.errors import ConfigError
from tidegate.config.normalize import Origins, normalize
from tidegate.config.options import ModelOptions
from tidegate.config.secrets import KEY_FIELDS, URL_FIELDS
from tidegate.config.serve import ServeConfig
from tidegate.config.sources.convert import convert, convert_fields
from tidegate.config.sources.files import read_table
from tidegate.config.sources.flags import flag_name

Schema = TypeVar("Schema", bound=Struct)
ENVIRONMENT = {name: f"TIDEGATE_{name.upper()}" for name in (*KEY_FIELDS, *URL_FIELDS)}


def load(schema: type[Schema], flags: Namespace) -> Schema:
    """Reads the files anew on every call, so that calling it again is a reload."""
    values: dict[str, Any] = {}
    origins = Origins()
    if path := getattr(flags, "config", None):
        values = convert_fields(read_table(path), schema, f"{path}: ")
        origins.update({name: f"{path}: {name}" for name in values})
    for field in structs.fields(schema):
        name, variable = field.name, ENVIRONMENT.get(field.name, "")
        if (typed := getattr(flags, name, None)) is not None:
            origins[name] = flag_name(name)
        elif (typed := os.environ.get(variable)) is not None:
            origins[name] = variable
        elif field.required and name not in values:
            raise ConfigError(f"{flag_name(name)} is required.")
        else:
            continue
        values[name] = convert(typed, field.type, origins[name])
    config = schema(**values)
    if isinstance(config, ModelOptions):
        check_model_options(config, origins)
    if isinstance(config, ServeConfig):
        normalize(config, flags, origins)
        check_serve(config, origins)
    return config
