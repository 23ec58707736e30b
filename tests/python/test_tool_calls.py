"""Calls to tools are read back as each family's chat template writes them."""

import json

import pytest

from cli_support import turns
from overspill._jobs.batching.transcripts import ChatReply
from overspill._models.chat.answers import AnswerFinder
from overspill._models.chat.calls import CallWatcher, find_call_form
from overspill._models.chat.chat_template import ChatTemplate
from overspill._models.chat.replies import ReplyFormat
from test_cli_generate_reasoning import TEMPLATES, needs_trl, tokenizer_for

pytestmark = needs_trl
ARGUMENTS = {"city": "Tromsø {1}\n  <b>", "zip": "9008", "days": 3, "units": ["mm"], "sun": False}
KINDS = {str: "string", int: "integer", list: "array", bool: "boolean"}
PROPERTIES = {key: {"type": KINDS[type(v)], "description": "."} for key, v in ARGUMENTS.items()}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": []}
FUNCTION = {"name": "get-weather", "description": "Rain.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"type": "function", "function": {"name": "get-weather", "arguments": ARGUMENTS}}
HERMES = f"<tool_call>\n{json.dumps(CALL['function'])}\n</tool_call>"


def read(tokenizer, text, is_finished=True):
    template = ChatTemplate(tokenizer, [tokenizer.eos_token_id])
    prompt = tokenizer.encode(template.render(turns("Rain?"), TOOLS, prompt=True))
    watcher = CallWatcher(find_call_form(tokenizer, template), TOOLS)
    reply = ChatReply(ReplyFormat(tokenizer, template), prompt, (), watcher)
    pieces = [*map(reply.add, tokenizer.encode(text)), reply.end(is_finished)]
    assert "".join(piece.answer for piece in pieces) == reply.answer
    assert all(call.name == "get-weather" for call in reply.calls)
    return reply.reasoning, reply.answer, [json.loads(call.arguments) for call in reply.calls]


@pytest.mark.parametrize(
    ("name", "count"),
    [
        *((name, 2) for name in ["qwen2_5", "qwen3", "qwen3_coder", "qwen3_6", "nemotron_3_nano"]),
        *((name, 2) for name in ["glm4moe", "glm4_7", "deepseekv3", "deepseekv3_v5", "gemma4"]),
        *((name, 2) for name in ["mistral_nemo", "mistral_medium_3_5"]),
        *((name, 1) for name in ["gptoss", "llama3_1"]),
    ],
)
def test_calls_as_a_template_writes_them(name, count):
    tokenizer = tokenizer_for(TEMPLATES[name])
    finder = AnswerFinder(ChatTemplate(tokenizer, [tokenizer.eos_token_id]), TOOLS, None)
    message = {"role": "assistant", "content": "", "tool_calls": [CALL] * count}
    assert read(tokenizer, finder.find(turns("Rain?"), message).text) == (
        "",
        "",
        [ARGUMENTS] * count,
    )


def test_gpt_oss_names_the_function_after_its_channel():
    text = (
        "<|channel|>analysis<|message|>Ask.<|end|><|start|>assistant<|channel|>commentary "
        f"to=functions.get-weather <|constrain|>json<|message|>{json.dumps(ARGUMENTS)}"
    )
    assert read(tokenizer_for(TEMPLATES["gptoss"]), text) == ("Ask.", "", [ARGUMENTS])


def test_what_is_not_a_whole_call_stays_text():
    tokenizer = tokenizer_for(TEMPLATES["qwen2_5"])
    for text in ["a < b <tool ", "So <tool_call>{</tool_call>", "<tool_call>[1]</tool_call>"]:
        assert read(tokenizer, text) == ("", text, [])
    assert read(tokenizer, HERMES, is_finished=False) == ("", HERMES, [])
    assert read(tokenizer, f"Wait.\n{HERMES} Done.") == ("", "Wait.\n Done.", [ARGUMENTS])
    text = 'Use {"name": "a", "age": 3}'
    assert read(tokenizer_for(TEMPLATES["llama3_1"]), text) == ("", text, [])


def test_a_tokenizers_own_form_comes_first():
    tokenizer = tokenizer_for(TEMPLATES["qwen2_5"])
    calls = {"open": "[[[", "close": "]]]", "content": "json", "repeats": True}
    thinking = {"open": "((", "close": "))"}
    fields = {"thinking": thinking, "tool_calls": calls, "content": {}}
    tokenizer.response_template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    text = f"((Use [[[.))So.[[[{json.dumps(CALL)}]]]"
    assert read(tokenizer, text) == ("Use [[[.", "So.", [ARGUMENTS])
