import shlex

from tidegate.cli import serve
from tidegate.cli.main import Parser
from tidegate.config.checks import require_engines
from tidegate.config.load import load
from tidegate.config.serve import ServeConfig


def serve_config(command_line):
    """The configuration that `tidegate serve` would start with."""
    parser = Parser(prog="tidegate serve", allow_abbrev=False)
    serve.add_arguments(parser)
    config = load(ServeConfig, parser.parse_flags(shlex.split(command_line)))
    require_engines(config)
    return config
