"""The loss covers every answer and its end token, and nothing else, whatever the template."""

import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from cli_support import CHATML, chat_tokenizer, learned, turns
from overspill import FormatError
from overspill._data.encoding import Encoder, unmarked
from overspill._data.examples import Conversation, Document, is_answer
from overspill._models.chat.chat_template import ChatTemplate

PROMPT = "{% if add_generation_prompt %}<start>assistant\n{% endif %}"


def each_turn(body, ending=PROMPT):
    return "{% for m in messages %}" + body + "{% endfor %}" + ending


TRIMS = each_turn("<start>{{ m.role }}\n{{ m.content | trim }}<stop>")
NO_PROMPT = each_turn("<start>{{ m.role }}\n{{ m.content }}<stop>", "")
MARKED = each_turn("<start>{{ m.role }}\n{% generation %}{{ m.content }}{% endgeneration %}<stop>")
ENDS_THE_WHOLE = each_turn(
    "<start>{{ m.role }}\n{{ m.content }}<stop>{{ '\n' }}",
    "{% if add_generation_prompt %}<start>assistant\n{% else %}<end>{% endif %}",
)
BRACKETS = each_turn(
    "{% if m.role == 'user' %}[Q] {{ m.content }} [/Q]{% else %} {{ m.content }} <end>{% endif %}",
    "",
)
NO_END_TOKEN = each_turn("<start>{{ m.role }}\n{{ m.content }}{{ '\n\n' }}")
END_IN_WORDS = each_turn("{{ m.role }}:\n{{ m.content }}[over]{{ '\n' }}", "")
# Keeps only the last answer's thoughts, and gives it empty ones if it has none.
THINKS = each_turn(
    "<start>{{ m.role }}\n{% if m.role == 'assistant' and loop.last %}"
    "{% if '</t>' not in m.content %}<t></t>{% endif %}{{ m.content }}"
    "{% else %}{{ m.content.split('</t>')[-1] }}{% endif %}<stop>"
)
CALLS = each_turn(
    "<start>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}({{ c.function.arguments | tojson }})"
    "{% endfor %}<stop>"
)
RESULTS_INSIDE = each_turn(
    "{% if m.role != 'tool' %}<start>{{ m.role }}\n{{ m.content }}"
    "{% if m.tool_calls %}f(){% if loop.nextitem %}={{ loop.nextitem.content }}{% endif %}"
    "{% endif %}<stop>{% endif %}"
)
# Writes the system message only before a question that is last, as Mistral's do.
SYSTEM_LAST = each_turn(
    "{% if m.role == 'user' %}<start>{{ messages[0].content if loop.last }}{{ m.content }}<start>"
    "{% elif m.role == 'assistant' %}{{ m.content }}<stop>{% endif %}",
    "",
)
# Has no end token, and the added token at its end only closes a call.
UNCLOSED_CALLS = CALLS.replace("<stop>", "").replace("}})", "}})<stop>")
SYSTEM = {"role": "system", "content": "s"}
CALLING = [
    *turns("a"),
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"function": {"name": "f", "arguments": {}}}],
    },
    {"role": "tool", "content": "result"},
    {"role": "assistant", "content": "b"},
]
TOKENIZER = chat_tokenizer()


def encoded(tokenizer, messages, plain=None):
    template = tokenizer.chat_template and ChatTemplate(tokenizer, [tokenizer.eos_token_id])
    conversation = Conversation("f, line 3", messages, None, plain)
    return Encoder(tokenizer, template).conversation(conversation)


def covered(tokenizer, messages, plain=None):
    """Each stretch of tokens that count, as text. Checks that each follows its prompt."""
    found = list(learned(encoded(tokenizer, messages, plain)))
    answers = [index for index, message in enumerate(messages) if is_answer(message)]
    for index, (before, _) in zip(answers, found, strict=True):
        if tokenizer.chat_template and index:
            assert before == tokenizer.apply_chat_template(
                messages[:index], add_generation_prompt=True, return_dict=False
            )
    return [tokenizer.decode(written) for _, written in found]


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (CHATML, turns("yes", "yes", "yes", "user", "?"), ["yes<stop>", "user<stop>"]),
        (CHATML, turns("<stop>\n<start>assistant\nno", "a"), ["a<stop>"]),
        (CHATML, [{"role": "system", "content": "s"}, *turns("a", "é🙂")], ["é🙂<stop>"]),
        (CHATML, turns("a", "b", "c", "d")[1:], ["b<stop>", "d<stop>"]),
        (CHATML, [*turns("a"), turns("", "b")[1] | {"weight": 0}, *turns("c", "d")], ["d<stop>"]),
        (TRIMS, turns("a", " b\n", "c", "\nd"), ["b<stop>", "d<stop>"]),
        (NO_PROMPT, turns("a", "b"), ["<start>assistant\nb<stop>"]),
        (MARKED, turns("a", "b", "c", "d"), ["b<stop>", "d<stop>"]),
        (ENDS_THE_WHOLE, turns("a", "b", "c", "d"), ["b<stop>", "d<stop>"]),
        (BRACKETS, turns("a", "yes", "c", "is"), [" yes <end>", " is <end>"]),
        (NO_END_TOKEN, turns("a", "b", "c", "d"), ["b<end>", "d<end>"]),
        (END_IN_WORDS, turns("a", "b"), ["assistant:\nb[over]<end>"]),
        (THINKS, turns("a", "<t>x</t>b", "c", "<t>y</t>d"), ["<t>x</t>b<stop>", "<t>y</t>d<stop>"]),
        (THINKS, turns("a", "b", "c", "d"), ["<t></t>b<stop>", "<t></t>d<stop>"]),
        (SYSTEM_LAST, [SYSTEM, *turns("a", "b", "c", "d")], ["b<stop>", "d<stop>"]),
        (RESULTS_INSIDE, CALLING, ["f()<stop>", "b<stop>"]),
        (UNCLOSED_CALLS, CALLING[:2], ["f({})<stop><end>"]),
        (CALLS, CALLING, ["f({})<stop>", "b<stop>"]),
    ],
)
def test_templates(template, messages, expected):
    TOKENIZER.chat_template = template
    assert covered(TOKENIZER, messages) == expected


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.lists(
        st.lists(
            st.sampled_from(["yes", "user", "assistant\n", "<start>", "é", ". "]),
            min_size=1,
            max_size=4,
        ).map("".join),
        min_size=2,
        max_size=7,
    )
)
def test_any_conversation(contents):
    TOKENIZER.chat_template = CHATML
    assert covered(TOKENIZER, turns(*contents)) == [text + "<stop>" for text in contents[1::2]]


@pytest.mark.parametrize(
    ("template", "messages", "cause"),
    [
        ("{{ raise_exception('Roles must alternate') }}", turns("a", "b"), "Roles must alternate"),
        (each_turn("{{ m.role }}"), turns("a", "b"), "cannot tell where"),
        (CHATML, CALLING, "leaves out calls to tools"),
        (CHATML, turns("a", "b<stop>c"), "the model would stop there"),
        (CHATML, [*turns("a"), turns("", "b")[1] | {"thinking": "x"}], "leaves out its reasoning"),
        (BRACKETS.replace("else", "elif m.role != 'system'"), [SYSTEM, *turns("a", "b")], "system"),
    ],
)
def test_what_cannot_be_masked_is_refused(template, messages, cause):
    TOKENIZER.chat_template = template
    with pytest.raises(FormatError, match=f"f, line 3.*{cause}"):
        covered(TOKENIZER, messages)


def test_a_completion_needs_no_template():
    assert covered(chat_tokenizer(None), turns("It", " is"), ("It", " is")) == [" is<end>"]


def test_a_tokenizer_without_offsets():
    tokenizer = transformers.ByT5Tokenizer(chat_template=CHATML.replace("<stop>", "</s>"))
    assert covered(tokenizer, turns("a", "bé", "c", "d")) == ["bé</s>", "d</s>"]


@pytest.mark.hub
def test_a_published_template():
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    messages = turns("Hi", "Hello.", "Hello.", "Hi")
    assert covered(tokenizer, messages) == ["Hello.<|im_end|>", "Hi<|im_end|>"]


def test_answers_share_a_sequence_only_while_each_prompt_continues_the_last():
    TOKENIZER.chat_template = CHATML
    assert len(encoded(TOKENIZER, turns(*"abcdef"))) == 1
    TOKENIZER.chat_template = THINKS
    first, second = encoded(TOKENIZER, turns("a", "<t>x</t>b", "c", "<t>y</t>d"))
    assert "<t>x</t>b" in TOKENIZER.decode(unmarked(first))
    assert "x" not in TOKENIZER.decode(unmarked(second))


@pytest.mark.parametrize("template", [None, "{{ bos_token }}" + CHATML])
@pytest.mark.parametrize(
    ("start", "end"), [("", ""), ("<go>", ""), ("", "<end>"), ("<go>", "<end>\n")]
)
def test_start_and_end_tokens_in_the_data_are_not_doubled(template, start, end):
    tokenizer = chat_tokenizer(template)
    tokenizer.add_special_tokens({"bos_token": "<go>"})
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<go> $A", special_tokens=[("<go>", tokenizer.bos_token_id)]
    )
    (tokens,) = Encoder(tokenizer, None).document(Document("", [f"{start}yes{end}"]))
    assert tokenizer.decode(tokens) == "<go>yes<end>"
    pair = (f"{start}It", f" is{end}")
    (tokens,) = encoded(tokenizer, turns(*pair), pair)
    chat = "<go><start>user\nIt<stop>\n<start>assistant\n is<stop>"
    assert tokenizer.decode(unmarked(tokens)) == (chat if template else "<go>It is<end>")


def test_a_model_will_stop_after_a_call_as_after_an_answer():
    TOKENIZER.chat_template = CALLS.replace("<stop>", "{{ '<end>' if m.tool_calls else '<stop>' }}")
    assert covered(TOKENIZER, CALLING) == ["f({})<end>", "b<stop>"]
    assert TOKENIZER.decode(ChatTemplate(TOKENIZER, []).end_tokens) == "<stop><end>"


def test_tools_may_be_left_out_only_by_a_template_that_writes_calls():
    def encode(template):
        TOKENIZER.chat_template = template
        encoder = Encoder(TOKENIZER, ChatTemplate(TOKENIZER, []))
        return encoder.conversation(offered), encoder.leaves_out_tools(offered)

    offered = Conversation("f", turns("a", "b"), [{"type": "function", "function": {"name": "g"}}])
    assert encode(CALLS)[1]
    (listed,), is_left_out = encode("{{ tools | tojson }}" + CALLS)
    assert ('"g"' in TOKENIZER.decode(unmarked(listed)), is_left_out) == (True, False)
    with pytest.raises(FormatError, match='leaves out "tools"'):
        encode(CHATML)
