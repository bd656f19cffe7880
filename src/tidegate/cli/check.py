"""`tidegate check`."""

import sys
from argparse import ArgumentParser, Namespace

import yaml

from tidegate.config.checks import require_engines
from tidegate.config.core_settings import core_settings
from tidegate.config.errors import ConfigError
from tidegate.config.load import load
from tidegate.config.names import unknown_fallbacks
from tidegate.config.secrets import masked
from tidegate.config.serve import ServeConfig


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("config", metavar="FILE", help="A TOML, YAML or JSON file for `tidegate serve`.")


def run(flags: Namespace) -> int:
    config = load(ServeConfig, flags)
    try:
        core_settings(config)
        if unknown := next(unknown_fallbacks(config), None):
            raise ConfigError(unknown)
        if config.names_engines:
            require_engines(config)
    except ConfigError as error:
        raise ConfigError(f"{flags.config}: {error}") from None
    # In UTF-8 whatever the locale, as the output is itself a configuration file.
    sys.stdout.buffer.write(yaml.safe_dump(masked(config), sort_keys=False, allow_unicode=True).encode())
    if not config.names_engines:
        print(f"{flags.config} names no engine: give MODEL or --worker-urls to `serve`.", file=sys.stderr)
    return 0
