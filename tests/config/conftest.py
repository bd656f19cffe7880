import pytest

from tidegate.config.load import ENVIRONMENT


@pytest.fixture(autouse=True)
def empty_folder_and_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ENVIRONMENT.values():
        monkeypatch.delenv(variable, raising=False)
