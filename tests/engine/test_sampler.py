from random import Random

import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tidegate.engine.model.sampler import sample
from tidegate.engine.work import SamplingParams, SamplingState

CASES = [
    SamplingParams(temperature=0.5),
    SamplingParams(top_k=3),
    SamplingParams(top_k=10**9),
    SamplingParams(top_p=0.5),
    SamplingParams(top_p=0.95, temperature=3),
    SamplingParams(top_k=200, top_p=0.7, temperature=2),
    SamplingParams(min_p=0.1),
]
DRAWS = 3000


@pytest.mark.parametrize("cases", [CASES, *([case] for case in CASES)])
def test_draws_follow_the_distribution_of_transformers(cases):
    logits = torch.randn(1, 600, generator=torch.Generator().manual_seed(0)) * 2
    rng = Random(0)
    states = [SamplingState(params, [], rng) for params in cases for _ in range(DRAWS)]
    drawn = torch.tensor([each.token_id for each in sample(logits.repeat(len(states), 1), states)])
    for params, token_ids in zip(cases, drawn.split(DRAWS), strict=True):
        scores = TemperatureLogitsWarper(float(params.temperature))(None, logits)
        for warper in (
            TopKLogitsWarper(params.top_k or 600),
            TopPLogitsWarper(params.top_p),
            MinPLogitsWarper(params.min_p),
        ):
            scores = warper(None, scores)
        expected, order = scores[0].softmax(-1).sort()
        shares = token_ids.bincount(minlength=600)[order] / DRAWS
        assert not shares[expected == 0].any()
        assert (shares.cumsum(0) - expected.cumsum(0)).abs().max() < 0.04
