"""`overspill generate`, against the stock `generate` of a model in memory."""

import json
import signal
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf

from cli_support import chat_tokenizer, flags_of, load, overspill, result_of, save_chat_model, turns
from overspill._cli.generate import cache, reply

TOKENIZER = chat_tokenizer()
STOP = TOKENIZER.convert_tokens_to_ids("<stop>")


def lively(kind=hf.LlamaConfig, **settings):
    """Large weights make each token depend on the whole prompt."""
    sizes = {"hidden_size": 64, "intermediate_size": 136, "num_attention_heads": 4}
    defaults = {"vocab_size": len(TOKENIZER), "num_hidden_layers": 2, "num_key_value_heads": 4}
    config = kind(**sizes | defaults | settings, initializer_range=0.2, eos_token_id=0)
    return hf.AutoModelForCausalLM.from_config(config)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_chat_model(model=lively())


def generate(*flags, model="model", typed=None):
    return overspill("generate", model, "--device=cpu", "--max-new-tokens=8", *flags, typed=typed)


def plain_reply(model, messages, **settings):
    if isinstance(messages, str):
        prompt = TOKENIZER(messages, return_tensors="pt").input_ids
    else:
        prompt = TOKENIZER.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
        ).input_ids
        settings["eos_token_id"] = [0, STOP]
    settings = {"max_new_tokens": 8, "do_sample": False} | settings
    prompt = prompt.to(model.device)
    tokens = model.generate(input_ids=prompt, attention_mask=torch.ones_like(prompt), **settings)
    return tokens[0, prompt.shape[1] :].tolist()


def decode(tokens):
    return TOKENIZER.decode(tokens, skip_special_tokens=True)


def test_greedy_tokens_are_plain_transformers_under_a_spill(tight):
    model = lively(num_hidden_layers=7, use_cache=False)
    model.generation_config.do_sample = True
    save_chat_model(model=model)
    flags = [*flags_of(tight), "--prompt=Where?", "--system=yes"]
    result = result_of(generate(*flags, "--json", "--trace=trace.json"))
    expected = plain_reply(model.eval(), [{"role": "system", "content": "yes"}, *turns("Where?")])
    assert (result["token_ids"], result["text"]) == (expected, decode(expected))
    assert result["tokens_per_second"] > 0
    assert 0 < result["bytes_read_per_token"] < result["report"]["moved_bytes"]["disk_read"] / 7
    assert json.loads(Path("trace.json").read_text())["traceEvents"]


def test_without_a_template_it_streams_the_continuation():
    Path("model/chat_template.jinja").unlink()
    run = generate("--prompt=It is")
    assert run.stdout_bytes.decode() == decode(plain_reply(load("model"), "It is")) + "\n"
    assert all(words in run.stderr for words in ("tokens/s", "read per token", "--max-new-tokens"))
    assert "needs a chat template" in generate("--prompt=a", "--system=b").stderr
    assert "the prompt is empty" in generate("--prompt=").stderr


def test_sampling_follows_the_seed():
    result = result_of(
        generate("--prompt=a", "--temperature=0.9", "--top-p=0.8", "--seed=5", "--json")
    )
    model = load("model")
    torch.manual_seed(5)
    expected = plain_reply(model, turns("a"), do_sample=True, temperature=0.9, top_p=0.8)
    assert result["token_ids"] == expected != plain_reply(model, turns("a"))


def test_a_reply_ends_at_the_templates_end_token():
    model = load("model")
    third = plain_reply(model, turns("a"))[2]
    model.lm_head.weight.data[[STOP, third]] = model.lm_head.weight.data[[third, STOP]]
    model.save_pretrained("model")
    assert result_of(generate("--prompt=a", "--json"))["token_ids"][2:] == [STOP]


@pytest.mark.parametrize(
    ("make", "flags", "reuses"),
    [
        (lively, [], True),
        (lambda: lively(hf.MistralConfig, sliding_window=6), [], None),
        (lambda: lively(hf.MambaConfig, state_size=4), [], False),
        (lively, ["--draft=draft"], False),
    ],
    ids=["full attention", "sliding", "recurrent", "draft"],
)
def test_a_chat_keeps_its_history_and_cache(make, flags, reuses, device, monkeypatch):
    save_chat_model(model=make())
    save_chat_model("draft", lively(num_hidden_layers=1))
    taken, take = [], cache.KeptCache.take
    monkeypatch.setattr(cache.KeptCache, "take", lambda *a: taken.append(take(*a)) or taken[-1])
    result = result_of(generate(*flags, f"--device={device}", "--json", typed="a\n\nWhere?\nyes\n"))
    model, said, expected = load("model"), [], []
    for message in ("a", "Where?", "yes"):
        tokens = plain_reply(model, turns(*said, message))
        said += [message, decode(tokens)]
        expected += tokens
    assert result["token_ids"] == expected
    assert reuses is None or list(map(bool, taken)) == [False, reuses, reuses]


def test_ctrl_c_ends_the_reply_and_not_the_chat(monkeypatch):
    put, calls, handler = reply._Streamer.put, [], signal.getsignal(signal.SIGINT)

    def pressing(streamer, value):
        calls.append(put(streamer, value))
        if len(calls) == 3:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(reply._Streamer, "put", pressing)
    tokens, model = result_of(generate("--json", typed="a\nyes\n"))["token_ids"], load("model")
    first = plain_reply(model, turns("a"))[: len(tokens) - 8]
    assert len(first) in (2, 3)
    assert tokens == first + plain_reply(model, turns("a", decode(first), "yes"))
    assert signal.getsignal(signal.SIGINT) is handler


def test_the_context_is_never_exceeded():
    save_chat_model(model=lively(max_position_embeddings=32))
    run = generate("--prompt", "door? " * 40, "--json")
    assert (run.exit_code, run.stdout) == (2, "")
    assert "the model's context holds 32" in run.stderr
    assert "Loading" not in run.stderr

    run = generate("--prompt=a", "--max-new-tokens=99", "--json")
    prompt = TOKENIZER.apply_chat_template(turns("a"), add_generation_prompt=True, return_dict=True)
    assert len(prompt.input_ids) + len(result_of(run)["token_ids"]) == 32
    assert "the end of the model's context" in run.stderr

    run = generate("--json", typed="a\nyes\n")
    assert "oldest turns are forgotten" in run.stderr
    assert result_of(run)["token_ids"][8:] == plain_reply(load("model"), turns("yes"))


def save_adapter():
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False
    )
    adapted = peft.get_peft_model(load("model"), config).eval()
    adapted.save_pretrained("adapter")
    return adapted


def test_an_adapter_is_a_model(tight):
    expected = plain_reply(save_adapter(), turns("a"))
    result = result_of(generate(*flags_of(tight), "--prompt=a", "--json", model="adapter"))
    assert result["token_ids"] == expected != plain_reply(load("model"), turns("a"))
    assert result["report"]["moved_bytes"]["disk_written"] == 0


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda: Path("model").rename("moved"),
            "base model that adapter/adapter_config.json names",
        ),
        (lambda: Path("adapter/adapter_config.json").write_text("{"), "is damaged"),
        (
            lambda: Path("adapter/adapter_model.safetensors").write_text("x"),
            "cannot load the adapter",
        ),
        (lambda: Path("adapter/adapter_model.safetensors").unlink(), "has no adapter_model"),
        (lambda: save_chat_model(model=lively(num_hidden_layers=1)), "does not fit its base"),
    ],
    ids=["no base", "config", "weights", "no weights", "another base"],
)
def test_a_broken_adapter_is_refused(damage, message):
    save_adapter()
    config = json.loads(Path("adapter/adapter_config.json").read_text())
    Path("adapter/adapter_config.json").write_text(
        json.dumps(config | {"base_model_name_or_path": "./model"})
    )
    damage()
    run = generate("--prompt=a", model="adapter")
    assert run.exit_code == 2
    assert message in run.stderr


def test_a_draft_shares_the_budget_and_may_have_another_vocabulary():
    save_chat_model("draft", lively(num_hidden_layers=1, vocab_size=len(TOKENIZER) + 8))
    result = result_of(generate("--prompt=a", "--draft=draft", "--ram=8MiB", "--json"))
    assert result["token_ids"] == plain_reply(load("model"), turns("a"))
    assert result["report"]["budget_bytes"]["ram"] == 6 * 2**20


def test_random_weights_need_only_a_config():
    lively().config.save_pretrained("bare")
    assert result_of(generate("--random-weights", "--prompt=a", "--json", model="bare"))[
        "token_ids"
    ]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--ram=1KiB", "smallest budget that works"),
        ("--temperature=inf", "--temperature cannot be inf"),
        ("--top-p=0", "--top-p cannot be 0"),
        ("--draft=./absent", "cannot find the model ./absent"),
        ("--trace=absent/trace.json", "--trace"),
        ("--prompt=\udcff", "not UTF-8"),
    ],
    ids=ascii,
)
def test_mistakes(flag, message):
    run = generate("--prompt=a", flag, "--json")
    assert (run.exit_code, run.stdout) == (2, "")
    assert message in run.stderr
