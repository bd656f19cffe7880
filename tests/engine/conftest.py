import os

import pytest

# As the server does, and before torch is imported: spinning threads would crawl on a loaded machine.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    from tests.engine.support import save_tiny_model

    folder = tmp_path_factory.mktemp("tiny")
    save_tiny_model(folder)
    return folder
