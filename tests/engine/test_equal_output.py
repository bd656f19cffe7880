"""Greedy output in float32 against transformers' and PEFT's own `generate`."""

import asyncio
import random
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.engine.support import REAL_MODEL, load, save_tiny_model, serve

NEW_TOKENS = 14
QUESTIONS = [
    "Name three planets.",
    "A baker has twelve loaves, sells five of them before noon and bakes nine more. What should she do next?",
    "Translate into French: the tide rises twice a day, and the gate keeps the sea out of the marsh.",
]


def generate(model, prompt, new_tokens, **options):
    """The new tokens, and the logprob of each."""
    output = model.generate(
        input_ids=torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
        do_sample=False,
        max_new_tokens=new_tokens,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    tokens = output.sequences[0, len(prompt) :]
    return tokens.tolist(), torch.cat(output.logits).log_softmax(-1)[range(len(tokens)), tokens].tolist()


async def assert_equal(served, prompt, expected, model="base", tolerance=1e-3, **options):
    tokens, logprobs = expected
    answer = await served.complete(
        prompt, model, max_tokens=len(tokens), temperature=0, logprobs=0, **options
    )
    pieces = [
        served.engine.model.tokenizer.token_bytes(each).decode(errors="backslashreplace") for each in tokens
    ]
    for choice in answer.choices:
        assert choice.logprobs.tokens == pieces
        assert choice.logprobs.token_logprobs == pytest.approx(logprobs, abs=tolerance)
    return answer.usage.prompt_tokens_details.cached_tokens


def rescheduled(model, **changes):
    return replace(model, scheduler_config=replace(model.scheduler_config, **changes))


def random_prompt(length):
    return random.Random(length).choices(range(256), k=length)


@pytest.fixture(scope="module")
def real_cases():
    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    reference = AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype="float32")
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    return [(prompt, generate(reference, prompt, NEW_TOKENS)) for prompt in prompts]


@pytest.fixture(scope="module")
def real_model():
    return load(REAL_MODEL, dtype="float32")


async def test_real_model_alone_and_after_a_prefix_hit(real_model, real_cases):
    async with serve(real_model) as served:
        assert await assert_equal(served, *real_cases[1]) == 0
        assert await assert_equal(served, *real_cases[1]) == 32


async def test_real_model_in_a_mixed_batch_with_chunked_prefill(real_model, real_cases):
    span_lengths = []

    def run(spans):
        span_lengths.append([len(span.token_ids) for span in spans])
        return real_model.run(spans)

    async with serve(replace(rescheduled(real_model, max_num_batched_tokens=24), run=run)) as served:
        await asyncio.gather(*(assert_equal(served, *case) for case in real_cases))
    assert max(map(sum, span_lengths)) == 24 < min(len(prompt) for prompt, _ in real_cases)
    assert any(min(lengths) == 1 < max(lengths) for lengths in span_lengths)


async def test_real_model_after_preemption(real_model, real_cases):
    prompt, expected = real_cases[1]
    assert len(prompt) < 64 < len(prompt) + NEW_TOKENS - 1  # both children outgrow their second block
    async with serve(rescheduled(real_model, num_blocks=4, enable_prefix_caching=False)) as served:
        await assert_equal(served, prompt, expected, n=2)
        assert (await served.metrics())["tidegate_preemptions_total"] > 0


@pytest.mark.parametrize("is_eager", [False, True])
async def test_real_model_with_packed_weights_answers_a_chat(real_cases, is_eager):
    prompt, expected = real_cases[0]
    async with serve(load(REAL_MODEL, enforce_eager=is_eager)) as served:
        await assert_equal(served, prompt, expected, tolerance=0.01)
        chat = [{"role": "user", "content": "What is the capital of France? Answer in one word."}]
        answer = await served.client.chat.completions.create(model="base", messages=chat, temperature=0)
    assert "Paris" in answer.choices[0].message.content
    assert answer.choices[0].finish_reason == "stop"


LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 10000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FAMILIES = {
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "llama 3": ("llama", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 24}),
    "mistral with a window": ("mistral", {"sliding_window": 40}),
    "llama with GELU": ("llama", {"hidden_act": "gelu"}),
    "qwen2": ("qwen2", {}),
    "qwen2 with a window": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {"head_dim": 32}),
}


@pytest.mark.parametrize("family", FAMILIES)
async def test_each_family_with_compiled_kernels_and_without(family, tmp_path):
    model_type, changes = FAMILIES[family]
    reference = save_tiny_model(tmp_path, model_type, **changes)
    cases = [(prompt, generate(reference, prompt, 36)) for prompt in map(random_prompt, [1, 33, 150])]
    for is_eager in (False, True):
        model = load(tmp_path, dtype="float32", max_num_batched_tokens=50, enforce_eager=is_eager)
        async with serve(model) as served:
            await asyncio.gather(*(assert_equal(served, *case, n=2) for case in cases))


async def test_a_repetition_penalty_is_that_of_transformers(tmp_path):
    reference, prompt = save_tiny_model(tmp_path), random_prompt(90)
    expected = generate(reference, prompt, 20, repetition_penalty=1.7)
    assert expected != generate(reference, prompt, 20)
    async with serve(load(tmp_path, dtype="float32")) as served:
        await assert_equal(served, prompt, expected, extra={"repetition_penalty": 1.7})


async def test_bfloat16_stays_close(tmp_path):
    """It also decodes through the fused kernel, as a GPU does."""
    reference = save_tiny_model(tmp_path, "mistral", sliding_window=40)
    prompts = [random_prompt(length) for length in (5, 100)]
    async with serve(load(tmp_path, dtype="bfloat16")) as served:
        answer = await served.complete(prompts, max_tokens=6, logprobs=0, extra={"logit_bias": {"7": 100}})
    for prompt, choice in zip(prompts, answer.choices, strict=True):
        expected = reference(torch.tensor([prompt + [7] * 5])).logits[0, -6:].log_softmax(-1)[:, 7]
        assert choice.logprobs.token_logprobs == pytest.approx(expected.tolist(), abs=0.25)


ADAPTERS = {
    "narrow": {"r": 4, "lora_alpha": 2, "target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1]},
    "wide": {
        "r": 8,
        "use_rslora": True,
        "target_modules": "all-linear",
        "rank_pattern": {"k_proj": 2},
        "alpha_pattern": {"up_proj": 1},
    },
}


async def test_adapters_in_one_batch_equal_peft_and_share_no_blocks(tmp_path):
    prompt = random_prompt(70)
    expected = {"base": generate(save_tiny_model(tmp_path), prompt, 20)}
    for name, settings in ADAPTERS.items():
        config = LoraConfig(init_lora_weights=False, **settings)
        adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(tmp_path), config)
        adapted.save_pretrained(tmp_path / name)
        expected[name] = generate(adapted, prompt, 20)
        assert expected[name] != expected["base"]
    modules = [f"{name}={tmp_path / name}" for name in ADAPTERS]
    async with serve(load(tmp_path, dtype="float32", lora_modules=modules)) as served:
        for cached_tokens in (0, 64):
            hits = await asyncio.gather(
                *(assert_equal(served, prompt, expected[name], name) for name in expected)
            )
            assert hits == [cached_tokens] * 3
        cards = (await served.get("/v1/models"))["data"]
        assert [(card["id"], card["parent"]) for card in cards] == [
            ("base", None),
            ("narrow", "base"),
            ("wide", "base"),
        ]
        async with await served.chat(model="wide", max_tokens=None, stream=True):
            assert (await served.get("/load"))["active_adapters"] == ["wide"]
            assert (await served.metrics())["tidegate_adapter_requests_inflight:wide"] == 1
        await served.until_load(active_adapters=[], running=0)
