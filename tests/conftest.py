import contextlib

import pytest

from tests.support.mock_engine import MockEngine
from tests.support.store import Store


@pytest.fixture
async def stack():
    async with contextlib.AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def mock(stack):
    return lambda *args, **fields: stack.enter_async_context(MockEngine(*args, **fields))


@pytest.fixture
def absent_store():
    store = Store()
    yield store
    store.stop()


@pytest.fixture
def store(absent_store):
    absent_store.start()
    return absent_store
