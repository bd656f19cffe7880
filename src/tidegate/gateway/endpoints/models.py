"""`/v1/models`: every model that any engine has listed, and that the caller may use."""

from typing import Any
from urllib.parse import unquote

from tidegate.core.types.model import Model
from tidegate.gateway.http.messages import HttpRequest, Reply, json_reply
from tidegate.gateway.intake.catalog import Catalog
from tidegate.gateway.relay.keys import Caller


def list_models(catalog: Catalog, created: int, http: HttpRequest, caller: Caller) -> Reply:
    models = catalog.models_of(caller)
    if name := unquote(http.path.removeprefix(b"/v1").removeprefix(b"/models").removeprefix(b"/")):
        return json_reply(_entry(models[catalog.resolve(name, caller)], created))
    return json_reply({"object": "list", "data": [_entry(each, created) for each in models.values()]})


def _entry(model: Model, created: int) -> dict[str, Any]:
    return {
        "id": model.card.name,
        "object": "model",
        "created": created,
        "owned_by": "tidegate-gateway",
        "max_model_len": max(model.context_tiers, default=None),
        "parent": model.card.parent,
    }
