"""The compiled kernels against PyTorch, and how they are built, kept and done without."""

import logging
import platform
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest
import torch
from torch.testing import assert_close

from tests.engine.support import load, save_tiny_model
from tests.support.programs import require
from tidegate.engine.model.native.kernels import Kernels
from tidegate.engine.work import SamplingParams, SamplingState, Span

HEAD_DIM = 16  # the tiny model's, whose builds these tests then share
PROCESSORS = {"this one": "cc"}
if platform.machine() == "x86_64":
    PROCESSORS |= {"without AVX-512": "cc -mno-avx512f", "without AVX": "cc -mno-avx"}


def next_logprobs(model):
    """After a prompt that ends within a block, and after one more token."""
    state = SamplingState(SamplingParams(temperature=0, num_logprobs=20), [], Random())
    spans = Span(list(range(70)), 0, [2, 0, 1], None, state), Span([9], 70, [2, 0, 1], None, state)
    return [logprob for span in spans for _, logprob in model.run([span])[0].alternatives]


@pytest.fixture(autouse=True)
def compiler():
    require("cc")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Its weights are bfloat16, as those of most real models are."""
    folder = tmp_path_factory.mktemp("model")
    save_tiny_model(folder, "qwen2").bfloat16().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def expected(tiny):
    return pytest.approx(next_logprobs(load(tiny, dtype="float32", enforce_eager=True)), abs=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_products_of_any_shape(dtype):
    if dtype == torch.float16 and platform.machine() != "x86_64":
        pytest.skip("needs AVX2")
    kernels, rng = Kernels(HEAD_DIM, dtype), Random(0)
    for rows in [*range(1, 19), 95, 96, 97, 200]:
        columns, depth = rng.randint(1, 300), rng.randint(1, 700)
        weight, bias, inputs = (
            torch.randn(columns, depth).to(dtype),
            torch.randn(columns),
            torch.randn(rows, depth),
        )
        product = torch.addmm(bias, inputs, weight.float().T)
        assert_close(kernels.matmul_by(weight, bias)(inputs), product, atol=1e-3, rtol=0)


def test_the_gate_holds_at_the_extremes():
    gates = torch.cat([torch.linspace(-100, 100, 2001), torch.tensor([-1e4, 1e4, 0.0])])
    gated = Kernels(HEAD_DIM, torch.bfloat16).gate(torch.cat([gates, torch.ones_like(gates)])[None])
    assert_close(gated[0], torch.nn.functional.silu(gates), atol=1e-12, rtol=2e-6)


def test_more_threads_than_cores_and_two_callers_lose_no_task(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 7)
    weight = torch.randint(-8, 8, (640, 512)).float()
    matmul = Kernels(2, torch.bfloat16).matmul_by(weight, None)  # a build, and so a team, of its own

    def is_exact(seed):
        inputs = torch.randint(-8, 8, (1 + seed % 5, 512)).float()
        return torch.equal(matmul(inputs), inputs @ weight.T)

    with ThreadPoolExecutor(2) as callers:
        assert all(callers.map(is_exact, range(500)))


@pytest.mark.parametrize("processor", PROCESSORS)
def test_a_bfloat16_checkpoint_loses_nothing(processor, tiny, expected, monkeypatch, caplog):
    monkeypatch.setenv("CC", PROCESSORS[processor])
    with caplog.at_level(logging.INFO):
        assert next_logprobs(load(tiny)) == expected
    assert "with torch.bfloat16 weights" in caplog.text


def test_a_build_is_kept_and_a_damaged_one_is_replaced(tiny, expected, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "first"))
    load(tiny)
    (built,) = (tmp_path / "first/tidegate").iterdir()
    inode = built.stat().st_ino
    load(tiny)
    assert built.stat().st_ino == inode

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    damaged = tmp_path / "tidegate" / built.name
    damaged.parent.mkdir()
    damaged.write_text("damaged")
    assert next_logprobs(load(tiny)) == expected
    assert damaged.stat().st_size == built.stat().st_size


def test_a_cache_that_cannot_be_written_costs_only_the_build(tiny, expected, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tiny / "config.json"))
    assert next_logprobs(load(tiny)) == expected


@pytest.mark.parametrize("compiler_name", ["no-such-compiler", "false"])
def test_without_a_compiler_it_says_so_and_goes_on(compiler_name, tiny, expected, monkeypatch, caplog):
    monkeypatch.setenv("CC", compiler_name)
    with caplog.at_level(logging.INFO):
        assert next_logprobs(load(tiny, dtype="float32")) == expected
    assert "in PyTorch alone" in caplog.text and compiler_name in caplog.text
