import json

import pytest

from tests.support.rig import ADMIN_KEY, started


@pytest.fixture
async def engine(mock):
    return await mock()


@pytest.fixture
def config_path(tmp_path):
    return tmp_path / "tidegate.json"


@pytest.fixture
def configure(config_path):
    def write(*engines, **settings):
        defaults = {"worker_urls": [engine.url for engine in engines], "admin_key": ADMIN_KEY}
        config_path.write_text(json.dumps(defaults | settings))

    return write


@pytest.fixture
def serve(stack, config_path, configure):
    """A gateway for these engines, with these settings in its file, once all the engines are ready."""

    async def start(*engines, wait_for="/ready", tls=None, **settings):
        configure(*engines, **settings)
        gateway = await stack.enter_async_context(started(config=config_path, wait_for=wait_for, tls=tls))
        if len(engines) > 1 and wait_for == "/ready":
            await gateway.until_metric("engine_ready", len(engines))
        return gateway

    return start
