"""Real programs that some tests need."""

import os
import shutil

import pytest


def require(*names):
    """The path of the first that is installed. Without one, the test is skipped; in CI it fails."""
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {' or '.join(names)} on PATH")
    return path
