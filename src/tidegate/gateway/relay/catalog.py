"""Which model a request means by the name that it gives."""

from collections.abc import Callable, Mapping

from tidegate.core.types.model import Model
from tidegate.gateway.relay.refusals import no_engine_error
from tidegate.wire.errors import ApiError

MODELS_NAMED = 8


class Catalog:
    """A view of the core's models. `all_known` says whether every engine has listed its own."""

    def __init__(self, models: Mapping[str, Model], all_known: Callable[[], bool]) -> None:
        self.models = models
        self._all_known = all_known

    def resolve(self, asked: str | None) -> str:
        models = self.models
        if asked is not None and asked in models:
            return asked
        bases = [name for name, model in models.items() if model.base is model]
        if not asked and len(bases) == 1:
            return bases[0]
        if f"{asked}:latest" in models:  # Ollama lists the tag that its clients leave out
            return f"{asked}:latest"
        if not models:
            raise no_engine_error()
        served = ", ".join(list(models)[:MODELS_NAMED])
        if not asked:
            raise ApiError(400, f"`model` is required, since several are served: {served}.", "model")
        unheard = "" if self._all_known() else " Some engines have not been reached yet."
        raise ApiError(404, f"The model `{asked[:200]}` does not exist. Served: {served}.{unheard}", "model")
