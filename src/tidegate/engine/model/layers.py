"""A decoder layer, with the weights of transformers' own, in as few operations as it can have."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm

from tidegate.engine.model.attention import AttentionLayer, PagedBatch
from tidegate.engine.model.lora import Adapter
from tidegate.engine.model.native.kernels import CompiledBatch, Kernels


def can_pack_float16() -> bool:
    return "fbgemm" in torch.backends.quantized.supported_engines and hasattr(
        torch.ops.quantized, "linear_prepack_fp16"
    )


@dataclass
class Compute:
    """Owns what all layers share: the device, the number format, and the adapters with their tokens."""

    device: torch.device
    dtype: torch.dtype
    weight_dtype: torch.dtype
    """On a CPU it may have 16 bits while the maths stays float32: half the memory traffic."""
    adapters: list[Adapter]
    kernels: Kernels | None = None
    adapter_rows: dict[str, Tensor] = field(default_factory=dict)
    """The tokens of the current step that each adapter applies to."""

    def place(self, weight: Tensor) -> Tensor:
        return weight.detach().to(self.device, self.dtype)

    def matmul_by(self, weight: Tensor, bias: Tensor | None = None) -> Callable[[Tensor], Tensor]:
        bias = None if bias is None else self.place(bias)
        if self.kernels:
            return self.kernels.matmul_by(weight, bias)
        if self.weight_dtype == self.dtype:
            return partial(linear, weight=self.place(weight), bias=bias)
        packed = torch.ops.quantized.linear_prepack_fp16(self.place(weight), bias)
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


class Norm:
    """Owns the weights of one RMS normalization."""

    def __init__(self, compute: Compute, original: Any) -> None:
        self._kernels = compute.kernels
        self._weight = compute.place(original.weight)
        self._epsilon = original.variance_epsilon
        self._scaled_weight: Tensor = self._weight * len(self._weight) ** 0.5
        self._least_length = self._weight.new_tensor((self._epsilon * len(self._weight)) ** 0.5)

    def __call__(self, hidden: Tensor, update: Tensor | None) -> Tensor:
        """It first adds the update to `hidden`, in place."""
        if self._kernels:
            return self._kernels.add_and_norm(hidden, update, self._weight, self._epsilon)
        if update is not None:
            hidden += update
        if hidden.dtype != torch.float32:
            return rms_norm(hidden, self._weight.shape, self._weight, self._epsilon)
        # This equals `rms_norm` and runs four kernels, where `rms_norm` on a CPU runs twice as many.
        length: Tensor = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True).hypot_(self._least_length)
        return (hidden * self._scaled_weight).div_(length)


class DecoderLayer:
    """Owns the weights of one of transformers' decoder layers."""

    def __init__(self, compute: Compute, original: Any, path: str) -> None:
        attention, mlp = original.self_attn, original.mlp
        self.attention = _attention_layer(compute, attention)
        self._attention_norm = Norm(compute, original.input_layernorm)
        self._qkv = Projection(compute, attention, f"{path}.self_attn", "q_proj", "k_proj", "v_proj")
        self._out = Projection(compute, attention, f"{path}.self_attn", "o_proj")
        self._mlp_norm = Norm(compute, original.post_attention_layernorm)
        self._gate_and_up = Projection(compute, mlp, f"{path}.mlp", "gate_proj", "up_proj")
        self._down = Projection(compute, mlp, f"{path}.mlp", "down_proj")
        self._gate: Callable[[Tensor], Tensor] = partial(_gate, mlp.act_fn.forward)
        if compute.kernels and attention.config.hidden_act == "silu":
            self._gate = compute.kernels.gate

    def __call__(self, hidden: Tensor, update: Tensor | None, batch: PagedBatch | CompiledBatch) -> Tensor:
        """Returns its update of `hidden`, which the next norm adds as it reads."""
        update = self._out(batch.attend(self._qkv(self._attention_norm(hidden, update)), self.attention))
        return self._down(self._gate(self._gate_and_up(self._mlp_norm(hidden, update))))


def _gate(activate: Callable[[Tensor], Tensor], halves: Tensor) -> Tensor:
    gate, up = halves.chunk(2, -1)
    return activate(gate).mul_(up)


def _attention_layer(compute: Compute, original: Any) -> AttentionLayer:
    config = original.config
    # Qwen sets the window layer by layer, and Mistral for the whole model.
    window_owner = config if config.model_type == "mistral" else original
    norms = [getattr(original, name) for name in ("q_norm", "k_norm") if hasattr(original, name)]
    return AttentionLayer(
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=original.head_dim,
        scale=original.scaling,
        window=getattr(window_owner, "sliding_window", None),
        head_norms=[compute.place(norm.weight) for norm in norms],
        epsilon=config.rms_norm_eps,
    )
