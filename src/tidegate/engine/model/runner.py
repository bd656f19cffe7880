"""One forward pass for a whole mixed batch."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import embedding

from tidegate.engine.model.attention import BLOCK_SIZE, LayerCache, PagedBatch, Rotary
from tidegate.engine.model.layers import Compute, DecoderLayer, Norm
from tidegate.engine.model.native.kernels import CompiledBatch
from tidegate.engine.model.sampler import sample
from tidegate.engine.work import Sample, Span


class ModelRunner:
    """Owns a transformers model's weights, and its KV cache."""

    def __init__(self, model: Any, compute: Compute) -> None:
        self._compute = compute
        self._layers: list[DecoderLayer] = []
        while model.model.layers:  # one by one, so that no weights are in memory twice
            path = f"model.layers.{len(self._layers)}"
            self._layers.append(DecoderLayer(compute, model.model.layers.pop(0), path))
        for adapter in compute.adapters:
            adapter.check_all_taken()
        self._embeddings = model.model.embed_tokens.weight.detach().to(compute.device)
        self._rotary = Rotary(model.model.rotary_emb, compute.device, compute.dtype)
        self._norm = Norm(compute, model.model.norm)
        is_tied = model.lm_head.weight is model.model.embed_tokens.weight
        self._head = compute.matmul_by(self._embeddings if is_tied else model.lm_head.weight)

    @property
    def block_bytes(self) -> int:
        token_numbers: int = sum(
            2 * layer.attention.num_kv_heads * layer.attention.head_dim for layer in self._layers
        )
        return BLOCK_SIZE * token_numbers * self._compute.dtype.itemsize

    def allocate_cache(self, num_blocks: int) -> None:
        dtype, device = self._compute.dtype, self._compute.device
        for attention in (layer.attention for layer in self._layers):
            attention.cache = LayerCache(
                num_blocks, attention.num_kv_heads, attention.head_dim, dtype, device
            )

    def run(self, spans: Sequence[Span]) -> list[Sample]:
        """Computes the spans' KV, and the next token for each span that has a sampling state."""
        # Asking each packed weight whether it overrides torch's functions takes a tenth of a short step.
        with torch.inference_mode(), torch._C.DisableTorchFunction():
            return self._run(spans)

    def _run(self, spans: Sequence[Span]) -> list[Sample]:
        device = self._compute.device
        token_ids: list[int] = []
        sampled_rows = []
        adapter_rows = defaultdict[str, list[int]](list)
        for span in spans:
            if span.adapter:
                adapter_rows[span.adapter] += range(len(token_ids), len(token_ids) + len(span.token_ids))
            token_ids += span.token_ids
            if span.sampling:
                sampled_rows.append(len(token_ids) - 1)
        self._compute.adapter_rows.clear()
        self._compute.adapter_rows |= {
            name: torch.tensor(rows, device=device) for name, rows in adapter_rows.items()
        }

        kernels = self._compute.kernels
        batch = CompiledBatch(spans, self._rotary, kernels) if kernels else PagedBatch(spans, self._rotary)
        hidden = embedding(torch.tensor(token_ids, device=device), self._embeddings).to(self._compute.dtype)
        update = None
        for layer in self._layers:
            update = layer(hidden, update, batch)
        if not sampled_rows:
            return []
        normed = self._norm(hidden, update)
        logits = self._head(normed if len(sampled_rows) == len(token_ids) else normed[sampled_rows]).float()
        return sample(logits, [span.sampling for span in spans if span.sampling])
