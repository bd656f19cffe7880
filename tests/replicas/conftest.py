import pytest

from tests.replicas.support import Store
from tests.support.mock_engine import MockEngine


@pytest.fixture
def absent_store():
    store = Store()
    yield store
    store.stop()


@pytest.fixture
def store(absent_store):
    absent_store.start()
    return absent_store


@pytest.fixture
async def engine():
    async with MockEngine() as engine:
        yield engine
