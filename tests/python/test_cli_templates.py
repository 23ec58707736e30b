"""The rule of docs/data.md, over every chat template that TRL installs."""

import contextlib
import functools
import importlib.util
import json
import re
from pathlib import Path

import pytest
import tokenizers
import transformers
from transformers.utils.chat_template_utils import render_jinja_template

from cli_support import learned, turns
from overspill import FormatError
from overspill._data.encoding import Encoder
from overspill._data.examples import Conversation
from overspill._models.chat.chat_template import ChatTemplate

TRL = importlib.util.find_spec("trl")
TEMPLATES = sorted(Path(TRL.origin).parent.glob("chat_templates/*.jinja")) if TRL else []
SPECIAL = re.compile(
    r"<\|\w+\|?>|<\w+\|>|<\uff5c[\w▁]+\uff5c>|</?(?:think|tool_call|assistant)>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]"
)
# What each family's generation_config.json stops at, beside the tokenizer's end token. The others
# are given none, as a base model is.
KNOWN_STOPS = {"glm": ["<|user|>", "<|observation|>"], "gptoss": ["<|return|>"]}
# Where each family ends an answer and a call, as its published models do. The rest use the
# tokenizer's end token, or ChatML's.
ENDS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<\uff5cend▁of▁sentence\uff5c>"],
    "gemma4|diffusion": ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "idefics|smolvlm": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama": ["<|eot_id|>"],
    "muse": ["<|eot|>"],
    "phi3|phi4_mini": ["<|end|>"],
    "": ["<|im_end|>", "<eos>"],
}
PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "Its name."}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "D", "parameters": PORT}}]
CALL = {"name": "tide", "arguments": {"port": "Eld"}}
CALLING = [
    *turns("Ask-1"),
    {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]},
    {"role": "tool", "name": "tide", "content": "Result-1"},
    {"role": "assistant", "content": "Say-2"},
]
THINKING = [
    each | {"reasoning_content": f"Muse-{index}"} if index % 2 else each
    for index, each in enumerate(turns("Ask-1", "Say-1", "Ask-2", "Say-2"))
]
INLINE = turns("Ask-1", "<think>\nMuse-1\n</think>\n\nSay-1", "Ask-2", "Say-2")
# Each with its tools, its variables, and why it may be refused though transformers renders it.
CONVERSATIONS = {
    "plain": (turns("Ask-1", "Say-1", "Ask-2", "Say-2", "Ask-3", "Say-3"), None, None, None),
    "system": (
        [{"role": "system", "content": "Rule-1"}, *turns("Ask-1", "Say-1", "Ask-2", "Say-2")],
        None,
        None,
        None,
    ),
    "last call": (CALLING[:2], TOOLS, None, "leaves out (calls|.tools.)"),
    "call": (CALLING, TOOLS, None, "leaves out (calls|.tools.)"),
    "reasoning": (
        THINKING,
        None,
        {"enable_thinking": True},
        "leaves out its reasoning|thinking off",
    ),
    "inline": (INLINE, None, None, "thinking off"),
}
WORD = re.compile(r"(?:Ask|Say|Rule|Muse|Result)-\d|Eld")


def byte_tokenizer(path):
    source = path.read_text(encoding="utf-8")
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(letters)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(sorted({*SPECIAL.findall(source), *family(KNOWN_STOPS, path)}))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<bos>", eos_token="<eos>", chat_template=source
    )


def family(table, path):
    return next((value for names, value in table.items() if re.match(names, path.stem)), [])


def prompts_in_use(tokenizer, history, tools, variables):
    """transformers' own, for each spelling of the history that it takes."""
    as_text = json.dumps(history).replace('{"port": "Eld"}', json.dumps('{"port": "Eld"}'))
    in_parts = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in history]
    aliased = json.dumps(history).replace("reasoning_content", "thinking")
    nulled = as_text.replace('"content": ""', '"content": null')
    with_ids = json.dumps(history).replace('[{"type"', '[{"id": "call00001", "type"')
    with_ids = with_ids.replace('"role": "tool"', '"role": "tool", "tool_call_id": "call00001"')
    for messages in (history, in_parts, *map(json.loads, [as_text, nulled, aliased, with_ids])):
        try:
            yield tokenizer.apply_chat_template(
                messages, tools, add_generation_prompt=True, return_dict=False, **variables or {}
            )
        except Exception:
            continue
    # As servers render it, and transformers did until it began to drop a null content.
    with contextlib.suppress(Exception):
        (text,), _ = render_jinja_template(
            [json.loads(nulled)],
            tools,
            chat_template=tokenizer.chat_template,
            add_generation_prompt=True,
            **tokenizer.special_tokens_map | (variables or {}),
        )
        yield tokenizer.encode(text)


def rendered(tokenizer, messages, tools, variables):
    """Empty if transformers does not take the messages as they are spelled."""
    try:
        return tokenizer.apply_chat_template(messages, tools, tokenize=False, **variables or {})
    except Exception:
        return ""


@functools.cache
def kinds_taken(path):
    """Checks the rule for each kind of conversation, and returns those that were not refused."""
    tokenizer, taken = byte_tokenizer(path), []
    known = tokenizer.convert_tokens_to_ids([*family(KNOWN_STOPS, path), "<eos>"])
    template = ChatTemplate(tokenizer, known)
    stops = {*known, *template.end_tokens}
    for kind, (messages, tools, variables, causes) in CONVERSATIONS.items():
        conversation = Conversation(kind, messages, tools, variables=variables)
        try:
            found = list(learned(Encoder(tokenizer, template).conversation(conversation)))
        except FormatError as error:
            is_impossible = not any(prompts_in_use(tokenizer, messages, tools, variables))
            assert is_impossible or (causes and re.search(causes, str(error))), error
            continue
        taken.append(kind)
        answers = [index for index, each in enumerate(messages) if each["role"] == "assistant"]
        for index, (before, written) in zip(answers, found, strict=True):
            assert before in prompts_in_use(tokenizer, messages[:index], tools, variables), kind
            seen, text = tokenizer.decode(before), tokenizer.decode(written)
            given = [m["content"] for m in messages[:index] if m["role"] != "assistant"]
            assert all(each in seen for each in given), (kind, seen)
            assert sorted(WORD.findall(text)) == sorted(WORD.findall(str(messages[index]))), text
            assert [token in stops for token in written].index(True) == len(written) - 1, text
            ends, stop = family(ENDS, path), tokenizer.decode(written[-1:])
            whole = rendered(tokenizer, messages[: index + 1], tools, variables)
            # Some of a family's templates end a call as they do any other answer.
            is_call = "tool_calls" in messages[index] and not whole.rstrip().endswith(ends[0])
            assert stop in (ends if ends is ENDS[""] else [ends[-is_call]]), (kind, text)
            # Where transformers goes on from the prompt, the model must write just that.
            is_plain = kind in ("plain", "system") and "<think>" not in seen[-9:]
            if is_plain and whole.startswith(seen) and "Say" in whole:
                assert whole.startswith(seen + text.removesuffix(stop)), (kind, text)
            assert seen.count("<bos>") <= 1 and "<bos>" not in text
            # A thought that is opened is closed once, before the answer.
            turn = seen[-9:] * seen.rstrip().endswith("<think>") + text
            assert turn.count("<think>") <= turn.count("</think>") <= 1, (kind, turn)
            assert "Say" not in turn.rpartition("</think>")[0], (kind, turn)
    return taken


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_each_answer_follows_its_prompt_and_ends_at_one_stop_token(path):
    assert "plain" in kinds_taken(path)


@pytest.mark.skipif(not TEMPLATES, reason="needs trl")
@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("deepseekv3", list(CONVERSATIONS)),
        ("deepseekv3_v3", ["last call", "call"]),
        ("deepseek_r1_distill", ["last call", "call"]),
        ("deepseek_r1_distill_v2", ["last call", "call"]),
        ("glm4moe", list(CONVERSATIONS)),
        ("gptoss", list(CONVERSATIONS)),
        ("llama3_1", ["system", "last call", "call", "inline"]),
        ("qwen3", list(CONVERSATIONS)),
    ],
)
def test_what_a_template_can_express_is_not_refused(name, kinds):
    assert set(kinds) <= set(kinds_taken(TEMPLATES[0].with_name(f"{name}.jinja")))


@pytest.mark.skipif(not TEMPLATES, reason="needs trl")
@pytest.mark.parametrize("name", ["gemma3", "glm5", "gptoss", "llama3_1", "phi3", "qwen3"])
@pytest.mark.parametrize("has_tokens", [False, True])
def test_a_prompt_that_has_been_through_the_template_does_not_go_through_again(name, has_tokens):
    path = TEMPLATES[0].with_name(f"{name}.jinja")
    tokenizer, end = byte_tokenizer(path), family(ENDS, path)[0]
    known = tokenizer.convert_tokens_to_ids([*family(KNOWN_STOPS, path), "<eos>"])
    prompt = tokenizer.apply_chat_template(turns("a"), add_generation_prompt=True, tokenize=False)
    pair = (prompt, "b" + end) if has_tokens else (prompt.removeprefix("<bos>"), "b")
    encoder = Encoder(tokenizer, ChatTemplate(tokenizer, known))
    (found,) = learned(encoder.conversation(Conversation("", turns(*pair), None, pair)))
    assert list(map(tokenizer.decode, found)) == [prompt, "b" + end]
