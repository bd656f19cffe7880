"""Watches an outside provider. It is asked for nothing but its models: only requests show how it is doing."""

import asyncio
import time

from tidegate.fleet.dialects.generic import Outside
from tidegate.fleet.model_list import ListedModel
from tidegate.fleet.monitor import Monitor
from tidegate.fleet.probe import ProbeError

MODELS_INTERVAL_S = 300.0
ABSENT_INTERVAL_S = 5.0


class ProviderMonitor(Monitor):
    async def run(self) -> None:
        worker, engine = self._worker, self._worker.engine
        worker.dialect, named = Outside(), worker.listing.config.models
        while True:
            try:
                names = named or [model.id for model in await self._list_models()]
                self._listed = list(map(ListedModel, names))  # its aliases must not redirect our own names
                self._tell_info()
                self._driver.tell(self._core.on_report, engine, None, time.monotonic())
                if not engine.healthy:
                    self._set_problem(None)
            except ProbeError as error:
                if not engine.ready:
                    self._set_problem(f"{error}; or name its models with `models`")
            await asyncio.sleep(MODELS_INTERVAL_S if engine.ready else ABSENT_INTERVAL_S)
