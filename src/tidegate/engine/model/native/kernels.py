"""The calls into the kernels. They take addresses, so every tensor must be contiguous float32 on the CPU."""

from collections.abc import Callable, Sequence
from ctypes import Structure, addressof, c_float, c_int64, c_void_p

import torch
from torch import Tensor
from torch.nn.functional import pad

from tidegate.engine.model.attention import BLOCK_SIZE, AttentionLayer, Rotary, token_places
from tidegate.engine.model.native.compiler import compile_kernels
from tidegate.engine.work import Span


class _Step(Structure):
    _fields_ = [
        *((name, c_int64) for name in ("token_count", "run_count")),
        *((name, c_void_p) for name in ("positions", "blocks", "runs", "tables", "cos", "signed_sin")),
    ]


class _Attention(Structure):
    _fields_ = [
        *((name, c_int64) for name in ("heads", "kv_heads", "window")),
        *((name, c_float) for name in ("scale", "epsilon")),
        *((name, c_void_p) for name in ("query_norm", "key_norm", "keys", "values")),
    ]


class Kernels:
    """Owns the compiled library. Raises `CompileError` if there is none to be had."""

    def __init__(self, head_dim: int, weight_dtype: torch.dtype) -> None:
        self._weight_dtype, name = weight_dtype, str(weight_dtype).removeprefix("torch.").upper()
        library = self._library = compile_kernels(HEAD_DIM=head_dim, BLOCK_SIZE=BLOCK_SIZE, **{name: 1})
        library.add_and_norm.argtypes = [*[c_void_p] * 4, c_int64, c_int64, c_float]
        library.gate.argtypes = [c_void_p, c_void_p, c_int64, c_int64]
        library.multiply.argtypes = [*[c_void_p] * 3, *[c_int64] * 3]
        library.store_and_attend.argtypes = [c_void_p] * 4
        library.grow_team(c_int64(torch.get_num_threads()))
        self.run_tokens = c_int64.in_dll(library, "run_tokens").value
        self._layers: dict[AttentionLayer, _Attention] = {}

    def matmul_by(self, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        """The weight is packed as matmul.c describes."""
        (columns, depth), lanes = weight.shape, c_int64.in_dll(self._library, "lanes").value
        padded = pad(weight.detach().to(self._weight_dtype), (0, 0, 0, -columns % (2 * lanes)))
        lines = padded.reshape(-1, 2, lanes, depth).permute(0, 3, 1, 2)
        panels = (lines.mT if self._weight_dtype == torch.bfloat16 else lines).contiguous()
        multiply = self._library.multiply

        def matmul(inputs: Tensor) -> Tensor:
            rows = inputs.shape[0]
            outputs = torch.empty(rows, columns)
            multiply(panels.data_ptr(), inputs.data_ptr(), outputs.data_ptr(), rows, depth, columns)
            return outputs if bias is None else outputs.add_(bias)

        return matmul

    def add_and_norm(self, hidden: Tensor, update: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
        normed, added = torch.empty_like(hidden), None if update is None else update.data_ptr()
        self._library.add_and_norm(
            hidden.data_ptr(), added, weight.data_ptr(), normed.data_ptr(), *hidden.shape, epsilon
        )
        return normed

    def gate(self, halves: Tensor) -> Tensor:
        rows, width = halves.shape
        gated = torch.empty(rows, width // 2)
        self._library.gate(halves.data_ptr(), gated.data_ptr(), rows, width // 2)
        return gated

    def store_and_attend(self, layer: AttentionLayer, step: _Step, heads: Tensor, attended: Tensor) -> None:
        if (fields := self._layers.get(layer)) is None:
            query_norm, key_norm = [weight.data_ptr() for weight in layer.head_norms] or (None, None)
            shape = layer.num_heads, layer.num_kv_heads, layer.window or 0, layer.scale, layer.epsilon
            cache = layer.cache.keys.data_ptr(), layer.cache.values.data_ptr()
            fields = self._layers[layer] = _Attention(*shape, query_norm, key_norm, *cache)
        self._library.store_and_attend(
            addressof(fields), addressof(step), heads.data_ptr(), attended.data_ptr()
        )


class CompiledBatch:
    """Owns the layout of one step's tokens, as attention.c reads it."""

    def __init__(self, spans: Sequence[Span], rotary: Rotary, kernels: Kernels) -> None:
        self._kernels = kernels
        runs: list[int] = []
        tables: list[int] = []
        stop = 0
        for span in spans:
            start, stop = stop, stop + len(span.token_ids)
            for first in range(start, stop, kernels.run_tokens):
                runs += first, min(kernels.run_tokens, stop - first), len(tables)
            tables += span.blocks
        positions, blocks = token_places(spans, rotary.device)
        self._arrays = positions, blocks, torch.tensor(runs), torch.tensor(tables), *rotary(positions)
        self._step = _Step(stop, len(runs) // 3, *(array.data_ptr() for array in self._arrays))

    def attend(self, heads: Tensor, layer: AttentionLayer) -> Tensor:
        attended = torch.empty(heads.shape[0], layer.num_heads * layer.head_dim)
        self._kernels.store_and_attend(layer, self._step, heads, attended)
        return attended
