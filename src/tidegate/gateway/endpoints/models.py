"""`/v1/models`: every model that any engine has listed."""

from typing import Any
from urllib.parse import unquote

from tidegate.core.types.model import Model
from tidegate.gateway.http.messages import HttpRequest, Reply, json_reply
from tidegate.gateway.intake.catalog import Catalog


def list_models(catalog: Catalog, created: int, http: HttpRequest) -> Reply:
    if name := unquote(http.path.removeprefix(b"/v1").removeprefix(b"/models").removeprefix(b"/")):
        return json_reply(_entry(catalog.models[catalog.resolve(name)], created))
    return json_reply({"object": "list", "data": [_entry(each, created) for each in catalog.models.values()]})


def _entry(model: Model, created: int) -> dict[str, Any]:
    return {
        "id": model.card.name,
        "object": "model",
        "created": created,
        "owned_by": "tidegate-gateway",
        "max_model_len": max(model.context_tiers, default=None),
        "parent": model.card.parent,
    }
