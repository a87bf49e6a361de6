"""A trained model: the first run, greedy text against transformers, and perplexity against llama.cpp."""

import granite as files
import pytest
from reference import llama_perplexity, random_ids, redlite_logits
from tools import REDLITE, redlite_json, run

PROMPTS = [
    "Explain in one sentence why the sky is blue.",
    "Write a Python function that reverses a string.",
    "What is 84 * 3 / 2?",
    "Translate into French: The library closes at  7 tonight.",
    "List three rivers of South America.",
    "Write a haiku about autumn.",
    "请用一句话介绍北京。",
    "Give a JSON object with the keys name and age.",
    "Summarise Hamlet in two sentences.",
    "Was bedeutet 🦀 für Programmierer?",
]
ANSWER_TOKENS = 32


def perplexity(model, windows, *options):
    return redlite_json("perplexity", model, files.text("scoring"), "--chunks", windows, *options)["perplexity"]


def their_perplexity(model, windows, *options):
    return llama_perplexity(model, files.text("scoring"), "--chunks", windows, *options)


def test_it_answers(granite, backend):
    assert "Paris" in run(REDLITE, "run", granite, "What is the capital of France?", "--max-tokens", 16, *backend)


def test_the_cpu_gives_the_same_bits_in_any_chunks(granite):
    ids = random_ids(280, 49000)
    runs = [["--chunk", 1], ["--chunk", 16], ["--chunk", 20, "--threads", 3], []]
    decoded, *others = (redlite_logits(granite, ids, "--backend", "cpu", *options).tobytes() for options in runs)
    assert [other == decoded for other in others] == [True] * 3


def test_llama_cpp_loads_the_converted_file_and_scores_it_alike(granite, backend):
    ours, theirs = perplexity(granite, 2, "--context", 128, *backend), their_perplexity(granite, 2, "-c", 128)
    # So few tokens leave both sides' rounding in the result.
    assert ours == pytest.approx(theirs, rel=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "Q4_K_M"])
def test_perplexity_of_trained_blocks(backend, kind):
    model, windows = files.quantized(kind), 8
    ours, exact = perplexity(model, windows, *backend), perplexity(model, windows, *backend, "--exact")
    theirs = their_perplexity(model, windows)
    print(f"{kind}: default {ours:.4f}, exact {exact:.4f}, llama.cpp {theirs:.4f}")
    assert ours == pytest.approx(theirs, rel=0.005) or abs(ours - exact) < abs(theirs - exact)


@pytest.fixture(scope="module")
def transformers_answer():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(files.checkpoint())
    model = AutoModelForCausalLM.from_pretrained(files.checkpoint(), dtype=torch.float32)

    def answer(prompt):
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=ANSWER_TOKENS)[0, inputs["input_ids"].shape[1] :]
        return tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    return answer


@pytest.mark.slow
@pytest.mark.parametrize("prompt", PROMPTS, ids=range(len(PROMPTS)))
def test_greedy_text_equals_that_of_transformers(backend, transformers_answer, prompt):
    options = ["--exact", "--temperature", 0, "--max-tokens", ANSWER_TOKENS, *backend]
    ours, theirs = redlite_json("run", files.bf16(), prompt, *options)["text"], transformers_answer(prompt)
    print(repr(theirs))
    # The limit may fall inside a character, of which Red Lite shows nothing.
    assert ours == theirs.rstrip("\ufffd")
