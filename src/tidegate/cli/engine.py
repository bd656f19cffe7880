"""`tidegate engine`."""

from argparse import ArgumentParser, Namespace

from tidegate.cli.model import add_model_argument, require_runnable
from tidegate.config.errors import ConfigError
from tidegate.config.load import load
from tidegate.config.options import EngineConfig
from tidegate.config.sources.flags import add_flags


def add_arguments(parser: ArgumentParser) -> None:
    add_model_argument(parser)
    add_flags(parser, EngineConfig)


def run(flags: Namespace) -> int:
    config = load(EngineConfig, flags)
    if config.model is None:
        raise ConfigError("Give a MODEL: a Hugging Face name or a folder.")
    require_runnable(config.model)
    from tidegate.engine import server

    server.run(config)
    return 0
