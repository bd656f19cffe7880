import contextlib

import pytest

from tests.support.mock_engine import MockEngine


@pytest.fixture
async def stack():
    async with contextlib.AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def mock(stack):
    return lambda *args, **fields: stack.enter_async_context(MockEngine(*args, **fields))
