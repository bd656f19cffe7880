"""One forward pass for a whole mixed batch."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import embedding

from tidegate.engine.model.attention import BLOCK_SIZE, LayerCache, PagedBatch
from tidegate.engine.model.layers import Compute, GatedMlp, Norm, PagedAttention, rotations
from tidegate.engine.model.sampler import sample
from tidegate.engine.work import Sample, Span


class ModelRunner:
    """Owns a transformers model and its KV cache. Its decoder layers stay, with our parts plugged in."""

    def __init__(self, model: Any, compute: Compute) -> None:
        self._compute = compute
        self._layers = list(model.model.layers)
        for index, layer in enumerate(self._layers):
            layer.self_attn = PagedAttention(compute, layer.self_attn, f"model.layers.{index}.self_attn")
            layer.mlp = GatedMlp(compute, layer.mlp, f"model.layers.{index}.mlp")
            layer.input_layernorm = Norm(compute, layer.input_layernorm)
            layer.post_attention_layernorm = Norm(compute, layer.post_attention_layernorm)
        for adapter in compute.adapters:
            adapter.check_all_taken()
        self._embeddings = model.model.embed_tokens.weight.detach().to(compute.device)
        self._rotary_embedding = model.model.rotary_emb.to(compute.device)
        self._norm = Norm(compute, model.model.norm)
        is_tied = model.lm_head.weight is model.model.embed_tokens.weight
        self._head = compute.matmul_by(self._embeddings if is_tied else model.lm_head.weight)

    @property
    def block_bytes(self) -> int:
        token_numbers: int = sum(
            2 * layer.self_attn.num_kv_heads * layer.self_attn.head_dim for layer in self._layers
        )
        return BLOCK_SIZE * token_numbers * self._compute.dtype.itemsize

    def allocate_cache(self, num_blocks: int) -> None:
        dtype, device = self._compute.dtype, self._compute.device
        for attention in (layer.self_attn for layer in self._layers):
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

        batch = PagedBatch(spans, device)
        hidden = embedding(torch.tensor(token_ids, device=device), self._embeddings).to(self._compute.dtype)
        position_embeddings = rotations(self._rotary_embedding, hidden, batch.positions)
        for layer in self._layers:
            hidden = layer.forward(hidden, position_embeddings=position_embeddings, batch=batch)
        if not sampled_rows:
            return []
        logits = self._head(self._norm(hidden[sampled_rows])).float()
        return sample(logits, [span.sampling for span in spans if span.sampling])
