"""LoRA adapters in PEFT's format."""

import json
import math
import re
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from tidegate.engine.errors import StartupError

_UNSUPPORTED_SETTINGS = ("use_dora", "layer_replication", "alora_invocation_tokens", "target_parameters")


class Adapter:
    """Owns an adapter's weights until the model's projections take them. Any left over are an error."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        try:
            self._settings = json.loads((folder / "adapter_config.json").read_text())
            self._weights = load_file(folder / "adapter_model.safetensors")
        except (OSError, ValueError, SafetensorError) as error:
            raise self._refusal(f"it cannot be read: {error}") from error
        if self._settings.get("peft_type") != "LORA":
            raise self._refusal(f"its type is {self._settings.get('peft_type')}, not LORA")
        for setting in _UNSUPPORTED_SETTINGS:
            if self._settings.get(setting):
                raise self._refusal(f"`{setting}` is not supported")

    def take(self, linears: dict[str, nn.Linear]) -> tuple[Tensor, Tensor] | None:
        """The down and the scaled up projection for fused linears, or None if it changes none of them."""
        downs, ups = zip(*(self._take_one(path, linear) for path, linear in linears.items()), strict=True)
        down = torch.cat(downs)
        return (down, torch.block_diag(*ups)) if len(down) else None  # type: ignore[no-untyped-call]

    def check_all_taken(self) -> None:
        if self._weights:
            raise self._refusal(f"{min(self._weights)} is not a LoRA weight of this model's attention or MLP")

    def _take_one(self, path: str, linear: nn.Linear) -> tuple[Tensor, Tensor]:
        down = self._weights.pop(f"base_model.model.{path}.lora_A.weight", torch.empty(0, linear.in_features))
        up = self._weights.pop(f"base_model.model.{path}.lora_B.weight", torch.empty(linear.out_features, 0))
        rank = len(down)
        if down.shape != (rank, linear.in_features) or up.shape != (linear.out_features, rank):
            raise self._refusal(f"its weights for {path} were made for another model")
        return down.float(), up.float() * self._scale(path, rank) if rank else up

    def _scale(self, path: str, rank: int) -> float:
        patterns = self._settings.get("alpha_pattern") or {}
        matches = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", path))
        alpha: float = next(matches, self._settings.get("lora_alpha", 8))
        return alpha / (math.sqrt(rank) if self._settings.get("use_rslora") else rank)

    def _refusal(self, cause: str) -> StartupError:
        return StartupError(f"The adapter {self.name!r} cannot be used: {cause}.")
