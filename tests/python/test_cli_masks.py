"""The loss covers every answer and its end token, and nothing else, whatever the template."""

import itertools

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from cli_support import CHATML, chat_tokenizer, turns
from overspill import FormatError
from overspill._cli.data.encoding import Encoder, unmarked
from overspill._cli.data.examples import Conversation
from overspill._cli.data.records import Tally
from overspill._hf.chat_template import ChatTemplate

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
    "{% for c in m.tool_calls %}{{ c.function.name }}(){% endfor %}<stop>"
)
RESULTS_INSIDE = each_turn(
    "{% if m.role != 'tool' %}<start>{{ m.role }}\n{{ m.content }}"
    "{% if m.tool_calls %}f(){% if loop.nextitem %}={{ loop.nextitem.content }}{% endif %}"
    "{% endif %}<stop>{% endif %}"
)
CALLING = [
    *turns("a"),
    {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f"}}]},
    {"role": "tool", "content": "result"},
    {"role": "assistant", "content": "b"},
]
TOKENIZER = chat_tokenizer()


def covered(tokenizer, messages, plain=None):
    """Each stretch of tokens that count, as text. Checks that the tokens are the template's."""
    template = tokenizer.chat_template and ChatTemplate(tokenizer, [tokenizer.eos_token_id])
    marked = Encoder(tokenizer, template).conversation(
        Conversation("f, line 3", messages, None, plain)
    )
    if template and tokenizer.chat_template != NO_END_TOKEN:
        stock = tokenizer.apply_chat_template(messages, return_dict=True)["input_ids"]
        assert unmarked(marked).tolist() == stock[: len(marked)]
    stretches = itertools.groupby(marked.tolist(), lambda token: token >= 0)
    return [tokenizer.decode(list(tokens)) for counts, tokens in stretches if counts]


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (CHATML, turns("yes", "yes", "yes", "user", "?"), ["yes<stop>", "user<stop>"]),
        (CHATML, turns("<stop>\n<start>assistant\nno", "a"), ["a<stop>"]),
        (CHATML, [{"role": "system", "content": "s"}, *turns("a", "é🙂")], ["é🙂<stop>"]),
        (CHATML, turns("a", "b", "c", "d")[1:], ["b<stop>", "d<stop>"]),
        (CHATML, [*turns("a"), turns("", "b")[1] | {"weight": 0}, *turns("c", "d")], ["d<stop>"]),
        (TRIMS, turns("a", " b\n", "c", "\nd"), ["b<stop>", "d<stop>"]),
        (NO_PROMPT, turns("a", "b", "c", "d"), ["b<stop>", "d<stop>"]),
        (MARKED, turns("a", "b", "c", "d"), ["b<stop>", "d<stop>"]),
        (ENDS_THE_WHOLE, turns("a", "b", "c", "d"), ["b<stop>", "d<stop>"]),
        (BRACKETS, turns("a", "yes", "c", "is"), [" yes <end>", " is <end>"]),
        (NO_END_TOKEN, turns("a", "b", "c", "d"), ["b", "d<end>"]),
        (END_IN_WORDS, turns("a", "b", "c", "d"), ["b[over]", "d[over]"]),
        (THINKS, turns("a", "<t>x</t>b", "c", "<t>y</t>d"), ["b<stop>", "<t>y</t>d<stop>"]),
        (THINKS, turns("a", "b", "c", "d"), ["b<stop>", "<t></t>d<stop>"]),
        (CALLS, CALLING, ["f()<stop>", "b<stop>"]),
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
        (RESULTS_INSIDE, CALLING, "cannot tell where"),
    ],
)
def test_what_cannot_be_masked_is_refused(template, messages, cause):
    TOKENIZER.chat_template = template
    with pytest.raises(FormatError, match=f"f, line 3: .*{cause}"):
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


def test_reasoning_that_the_template_drops_is_counted(monkeypatch):
    monkeypatch.setattr(TOKENIZER, "chat_template", THINKS)
    encoder, tally = Encoder(TOKENIZER, ChatTemplate(TOKENIZER, [])), Tally()
    encoder.conversation(Conversation("kept", turns("a", "<t>x</t> b", "c")), tally)
    encoder.conversation(Conversation("dropped", turns("a", "<t>x</t>b", "c", "d")), tally)
    (note,) = tally
    assert note.endswith("in 1 rows (the first: dropped).")
