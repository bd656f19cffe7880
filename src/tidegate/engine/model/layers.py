"""The parts that are plugged into transformers' decoder layers: paged attention and fused projections."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm

from tidegate.engine.model.attention import LayerCache, PagedBatch
from tidegate.engine.model.lora import Adapter


def can_pack_weights() -> bool:
    return "fbgemm" in torch.backends.quantized.supported_engines and hasattr(
        torch.ops.quantized, "linear_prepack_fp16"
    )


@dataclass
class Compute:
    """Owns what all layers share: the device, the number format, and the adapters with their tokens."""

    device: torch.device
    dtype: torch.dtype
    packs_weights: bool
    """Weights are float16 in FBGEMM's layout while the maths stays float32: half the memory traffic."""
    adapters: list[Adapter]
    adapter_rows: dict[str, Tensor] = field(default_factory=dict)
    """The tokens of the current step that each adapter applies to."""

    def place(self, weight: Tensor) -> Tensor:
        return weight.detach().to(self.device, self.dtype)

    def matmul_by(self, weight: Tensor, bias: Tensor | None = None) -> Callable[[Tensor], Tensor]:
        weight, bias = self.place(weight), None if bias is None else self.place(bias)
        if not self.packs_weights:
            return partial(linear, weight=weight, bias=bias)
        packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
        multiply: Callable[[Tensor, object], Tensor] = torch.ops.quantized.linear_dynamic_fp16.op
        return lambda inputs: multiply(inputs, packed)


class Projection:
    """Owns linear layers that read the same input, fused into one matrix, and the adapters' updates."""

    def __init__(self, compute: Compute, module: nn.Module, path: str, *names: str) -> None:
        linears = {f"{path}.{name}": getattr(module, name) for name in names}
        biases = [each.bias for each in linears.values() if each.bias is not None]
        weight = torch.cat([each.weight for each in linears.values()])
        self._multiply = compute.matmul_by(weight, torch.cat(biases) if biases else None)
        self._adapter_rows = compute.adapter_rows
        self._updates = {
            adapter.name: [compute.place(half) for half in update]
            for adapter in compute.adapters
            if (update := adapter.take(linears))
        }

    def __call__(self, inputs: Tensor) -> Tensor:
        outputs = self._multiply(inputs)
        for name, rows in self._adapter_rows.items():
            if name in self._updates:
                down, up = self._updates[name]
                outputs.index_add_(0, rows, linear(linear(inputs[rows], down), up))
        return outputs


class Norm(nn.Module):
    """Owns the weights of one RMS normalization."""

    def __init__(self, compute: Compute, original: Any) -> None:
        super().__init__()
        self._weight = compute.place(original.weight)
        self._epsilon = original.variance_epsilon
        self._scaled_weight: Tensor = self._weight * len(self._weight) ** 0.5
        self._least_length = self._weight.new_tensor((self._epsilon * len(self._weight)) ** 0.5)

    def forward(self, hidden: Tensor) -> Tensor:
        if hidden.dtype != torch.float32:
            return rms_norm(hidden, self._weight.shape, self._weight, self._epsilon)
        # This equals `rms_norm` and runs four kernels, where `rms_norm` on a CPU runs twice as many.
        length: Tensor = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True).hypot_(self._least_length)
        return (hidden * self._scaled_weight).div_(length)


class GatedMlp(nn.Module):
    """Owns one layer's gate, up and down projections."""

    def __init__(self, compute: Compute, original: Any, path: str) -> None:
        super().__init__()
        self._gate_and_up = Projection(compute, original, path, "gate_proj", "up_proj")
        self._down = Projection(compute, original, path, "down_proj")
        self._activate = original.act_fn.forward

    def forward(self, hidden: Tensor) -> Tensor:
        gate, up = self._gate_and_up(hidden).chunk(2, -1)
        return self._down(self._activate(gate).mul_(up))


class PagedAttention(nn.Module):
    """Owns one layer's attention projections and its part of the KV cache."""

    cache: LayerCache

    def __init__(self, compute: Compute, original: Any, path: str) -> None:
        super().__init__()
        config = original.config
        self.head_dim: int = original.head_dim
        self.num_kv_heads: int = config.num_key_value_heads
        self._num_heads: int = config.num_attention_heads
        self._scale: float = original.scaling
        # Qwen sets the window layer by layer, and Mistral for the whole model.
        window_owner = config if config.model_type == "mistral" else original
        self._window: int | None = getattr(window_owner, "sliding_window", None)
        self._qkv = Projection(compute, original, path, "q_proj", "k_proj", "v_proj")
        self._out = Projection(compute, original, path, "o_proj")
        self._head_norms = [
            Norm(compute, getattr(original, name)) for name in ("q_norm", "k_norm") if hasattr(original, name)
        ]

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        batch: PagedBatch,
        **_: object,
    ) -> tuple[Tensor, None]:
        """`position_embeddings` come from `rotations`."""
        sizes = (self._num_heads, self.num_kv_heads)
        heads = self._qkv(hidden_states).view(hidden_states.shape[0], -1, self.head_dim)
        rotating, values = heads.split_with_sizes((sum(sizes), self.num_kv_heads), 1)
        if self._head_norms:
            parts = zip(self._head_norms, rotating.split_with_sizes(sizes, 1), strict=True)
            rotating = torch.cat([norm(part) for norm, part in parts], 1)
        cos, signed_sin = position_embeddings
        rotated = rotating.roll(self.head_dim // 2, -1).mul_(signed_sin).addcmul_(rotating, cos)
        queries, keys = rotated.split_with_sizes(sizes, 1)
        return self._out(batch.attend(queries * self._scale, keys, values, self.cache, self._window)), None


def rotations(rotary_embedding: nn.Module, hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The model's cosines and sines as [token, 1, dim], with the rotation's minus sign folded in."""
    cos, sin = rotary_embedding(hidden, positions[None])
    sin[..., : sin.shape[-1] // 2].neg_()
    return cos[0, :, None], sin[0, :, None]
