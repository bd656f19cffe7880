"""Which model a request means by the name that it gives."""

from collections.abc import Callable, Mapping

from tidegate.core.types.model import Model
from tidegate.gateway.relay.refusals import no_engine_error
from tidegate.wire.errors import ApiError

MODELS_NAMED = 8


class Catalog:
    """A view of the core's models. `all_known` says whether every engine has listed its own."""

    def __init__(
        self, models: Mapping[str, Model], aliases: Mapping[str, str], all_known: Callable[[], bool]
    ) -> None:
        self.models, self._aliases = models, aliases
        self._all_known = all_known

    def resolve(self, asked: str | None) -> str:
        models = self.models
        if asked and (name := self._aliases.get(asked, asked)) in models:
            return name
        if not models:
            raise no_engine_error()
        served = ", ".join(list(models)[:MODELS_NAMED])
        if asked:
            unheard = "" if self._all_known() else " Some engines have not been reached yet."
            raise ApiError(
                404, f"The model `{asked[:200]}` does not exist. Served: {served}.{unheard}", "model"
            )
        bases = [
            name for name, model in models.items() if not model.card.parent and name not in self._aliases
        ]
        bases = [name for name in bases if not models[name].is_orphan] or bases
        if len(bases) != 1:
            raise ApiError(400, f"`model` is required, since several are served: {served}.", "model")
        return bases[0]
