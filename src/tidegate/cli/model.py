"""The MODEL argument that `serve` and `engine` share."""

from argparse import SUPPRESS, ArgumentParser
from importlib.util import find_spec

from tidegate.config.errors import ConfigError


def add_model_argument(parser: ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", default=SUPPRESS, metavar="MODEL", help="The same as --model.")


def require_engine_packages() -> None:
    missing = [name for name in ("torch", "transformers") if find_spec(name) is None]
    if missing:
        raise ConfigError(
            f"Running a model needs {' and '.join(missing)}. In a clone of Tidegate, run: "
            'pip install ".[engine]"'
        )
