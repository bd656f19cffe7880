"""The names of models: which mean the same, and where each one overflows to."""

from collections.abc import Iterator

from tidegate.config.errors import ConfigError, suggestion
from tidegate.config.serve import ServeConfig


def model_names(config: ServeConfig) -> dict[str, str]:
    """Each name of a model that has aliases or fallbacks, and the name that the model goes by."""
    return {
        name: model
        for model, own in config.models.items()
        if own.aliases or own.fallbacks
        for name in (model, *own.aliases)
    }


def fallback_chains(config: ServeConfig, where: str = "models") -> dict[str, tuple[str, ...]]:
    """Each model's fallbacks in the order in which they are tried: each is followed by its own."""
    names, chains = model_names(config), dict[str, tuple[str, ...]]()

    def chain_of(model: str, path: tuple[str, ...]) -> tuple[str, ...]:
        if model in path:
            loop = " -> ".join((*path[path.index(model) :], model))
            raise ConfigError(f"{where}.{path[-1]}.fallbacks: they form a loop: {loop}.")
        if model not in chains and model in config.models:
            others = [names.get(name, name) for name in config.models[model].fallbacks]
            chain = [name for other in others for name in (other, *chain_of(other, (*path, model)))]
            chains[model] = tuple(dict.fromkeys(chain))
        return chains.get(model, ())

    return {model: chain for model in config.models if (chain := chain_of(model, ()))}


def check_names(config: ServeConfig, where: str) -> None:
    owners = {model: model for model in config.models}
    for model, own in config.models.items():
        for alias in own.aliases:
            if (owner := owners.setdefault(alias, model)) != model:
                raise ConfigError(f"{where}.{model}.aliases: `{alias}` is already a name of `{owner}`.")
    fallback_chains(config, where)


def unknown_fallbacks(config: ServeConfig) -> Iterator[str]:
    """A message for each that stands nowhere else in the configuration, and so may be misspelt."""
    known = {*config.models, *model_names(config), config.served_model_name or config.model or ""}
    known.update(module.partition("=")[0] for module in config.lora_modules)
    for worker in config.workers:
        known.update(worker.models)
    for tenant in config.tenants.values():
        known.update(tenant.models or ())
    for model, own in config.models.items():
        for name in own.fallbacks:
            if name not in known:
                hint = suggestion(name, known) or " If an engine lists it, give it an entry in `models`."
                yield f"models.{model}.fallbacks: the model `{name}` is unknown.{hint}"
