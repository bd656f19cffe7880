import pytest


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    from tests.engine.support import save_tiny_model

    folder = tmp_path_factory.mktemp("tiny")
    save_tiny_model(folder)
    return folder
