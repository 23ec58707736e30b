"""The tokenizer and chat template of a GGUF file.

transformers' own conversion takes a path, differs between its versions, and uses GPT-2's rules for
any pre-tokenizer that it does not know.
"""

from typing import Any, NamedTuple

import tokenizers
import transformers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers
from transformers.tokenization_utils_base import generate_merges

from ..._native import FormatError
from .header import Gguf
from .metadata import Metadata
from .vocabulary import Kind, named_tokens, tokenizer_metadata, tokens_of

_SPACE = "\u2581"  # As SentencePiece writes it.
_LONGEST_PIECE = 1024  # Finding merges takes the square of a piece's length.
_ADDED = Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _by_letters(number: str, letters: str = r"\p{L}") -> str:
    words = rf"{_CONTRACTION}|{_LEAD}[{letters}]+"
    return rf"{words}|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_BLANKS}"


def _by_case(number: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


class _Splitting(NamedTuple):
    """How text is cut into words, within which bytes are merged."""

    pattern: str | None = None  # Without one, GPT-2's.
    first_patterns: tuple[str, ...] = ()  # Each cuts the text before `pattern` does.
    parts_digits: bool = False
    composes: bool = False  # To Unicode's NFC.
    keeps_words: bool = False  # A word that is a token is taken whole, whatever the merges say.
    adds_bos: bool = False  # Unless the file says otherwise.


_LLAMA3 = _Splitting(_by_letters(r"\p{N}{1,3}"), keeps_words=True, adds_bos=True)
_QWEN2 = _Splitting(_by_letters(r"\p{N}"), composes=True)
_TEKKEN = _Splitting(_by_case(r"\p{N}"), keeps_words=True, adds_bos=True)
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"
_DEEPSEEK3 = _Splitting(
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _BLANKS,
    (r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+"),  # The second is Han and kana.
)
_SPLITTINGS = {
    "dbrx": _Splitting(_LLAMA3.pattern),
    "deepseek-r1-qwen": _QWEN2,
    "deepseek-v3": _DEEPSEEK3,
    "glm4": _Splitting(_LLAMA3.pattern, keeps_words=True),
    "gpt-2": _Splitting(),
    "gpt-4o": _Splitting(_by_case(r"\p{N}{1,3}", f"{_CONTRACTION}?"), keeps_words=True),
    "llama-bpe": _LLAMA3,
    "llama-v3": _LLAMA3,
    "llama3": _LLAMA3,
    "pixtral": _TEKKEN,
    "qwen2": _QWEN2,
    "qwen35": _Splitting(_by_letters(r"\p{N}", r"\p{L}\p{M}"), composes=True),
    "refact": _Splitting(parts_digits=True),
    "smaug-bpe": _Splitting(_LLAMA3.pattern),
    "smollm": _Splitting(parts_digits=True),
    "starcoder": _Splitting(parts_digits=True),
    "tekken": _TEKKEN,
    "tekken-num3": _TEKKEN._replace(pattern=_by_case(_THOUSANDS)),
}


def tokenizer_of(gguf: Gguf, **settings: Any) -> Any:
    """`settings`, such as `padding_side`, take the place of the file's."""
    metadata, (tokens, kinds) = tokenizer_metadata(gguf), tokens_of(gguf)
    if not tokens:
        raise FormatError(f"{gguf.name} has no tokenizer")
    named = named_tokens(gguf, len(tokens))
    # The converter pads the vocabulary to the size of the model's table.
    used = [token for token, kind in enumerate(kinds) if kind != Kind.UNUSED]
    count = max([*used, *filter(None, named.values())], default=0) + 1
    vocabulary = {text: token for token, text in reversed(list(enumerate(tokens[:count])))}
    spelled = {role: None if token is None else tokens[token] for role, token in named.items()}
    if (model := metadata.text("model")) == "llama":
        backend, adds_bos = _sentencepiece(metadata, tokens, kinds, vocabulary, spelled), True
    elif model == "gpt2":
        splitting = _splitting_of(gguf)
        backend, adds_bos = _byte_level(gguf, vocabulary, splitting), splitting.adds_bos
    else:
        raise metadata.unsupported("model", "gpt2, llama")
    backend.add_tokens(
        [
            AddedToken(text, normalized=False, special=kind != Kind.USER_DEFINED)
            for text, kind in zip(tokens, kinds, strict=True)
            if kind in _ADDED
        ]
    )
    own = {
        "bos_token": spelled["bos"],
        "eos_token": spelled["eos"],
        "unk_token": spelled["unknown"],
        "pad_token": spelled["padding"],
        "add_bos_token": metadata.flag("add_bos_token", adds_bos) and named["bos"] is not None,
        "add_eos_token": metadata.flag("add_eos_token", False) and named["eos"] is not None,
        "chat_template": None if "chat_template" in settings else _chat_template(gguf),
        "clean_up_tokenization_spaces": False,
        "padding_side": "left",  # The file does not say, and a batch of prompts needs this.
        "model_input_names": ["input_ids", "attention_mask"],
    }
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **own | settings)
    # Given it earlier, transformers would look a large vocabulary's name up on the hub.
    tokenizer.name_or_path = gguf.name
    return tokenizer


def _splitting_of(gguf: Gguf) -> _Splitting:
    metadata = tokenizer_metadata(gguf)
    if (name := metadata.text("pre")) not in _SPLITTINGS:
        raise metadata.unsupported("pre", ", ".join(_SPLITTINGS))
    # The converter takes Granite 3's for Refact's, but Granite's own does not part digits.
    if name == "refact" and Metadata(gguf, "general.").text("architecture").startswith("granite"):
        return _Splitting()
    return _SPLITTINGS[name]


def _byte_level(gguf: Gguf, vocabulary: dict[str, int], splitting: _Splitting) -> Any:
    merges = [tuple(merge.split(" ")) for merge in tokenizer_metadata(gguf).each("merges", str)]
    for pair in merges:
        if len(pair) != 2 or not all(text in vocabulary for text in (*pair, "".join(pair))):
            raise FormatError(
                f"tokenizer.ggml.merges in {gguf.name} has {' '.join(pair)!r:.60}, which is not a "
                "merge of two of its tokens into a third"
            )
    backend = tokenizers.Tokenizer(
        models.BPE(vocabulary, merges, ignore_merges=splitting.keeps_words)
    )
    steps: list[Any] = [pre_tokenizers.Digits(individual_digits=True)] * splitting.parts_digits
    patterns = filter(None, (*splitting.first_patterns, splitting.pattern))
    steps += [pre_tokenizers.Split(tokenizers.Regex(each), "isolated") for each in patterns]
    steps.append(pre_tokenizers.ByteLevel(False, use_regex=splitting.pattern is None))
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    if splitting.composes:
        backend.normalizer = normalizers.NFC()
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(
    metadata: Metadata,
    tokens: list[str],
    kinds: list[int],
    vocabulary: dict[str, int],
    spelled: dict[str, str | None],
) -> Any:
    scores = metadata.each("scores", float, [0.0] * len(tokens), len(tokens))
    pieces = {text: token for text, token in vocabulary.items() if kinds[token] == Kind.NORMAL}
    if any(len(text) > _LONGEST_PIECE for text in pieces):
        raise metadata.wrong("tokens", f"of pieces that have at most {_LONGEST_PIECE} characters")
    # A file that was made from a tokenizer.json has no real scores, but keeps their order.
    has_scores = len({scores[token] for token in pieces.values()}) > 1
    ranks = {text: scores[at] if has_scores else -at for text, at in reversed(pieces.items())}
    model = models.BPE(
        vocabulary,
        generate_merges(pieces, ranks),
        unk_token=spelled["unknown"],
        fuse_unk=True,
        byte_fallback=True,
    )
    backend, has_prefix = tokenizers.Tokenizer(model), metadata.flag("add_space_prefix", True)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(
        _SPACE, "first" if has_prefix else "never", split=False
    )
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * has_prefix)
    return backend


def _chat_template(gguf: Gguf) -> str | dict[str, str] | None:
    """Some models have further ones, by name, such as one for tools."""
    metadata = Metadata(gguf, "tokenizer.")
    default: str | None = metadata.text("chat_template", None)
    if default and "{" not in default:  # Such as "mistral-v7", which is code in llama.cpp.
        raise metadata.wrong("chat_template", "a Jinja template, and not the name of one")
    further = Metadata(gguf, "tokenizer.chat_template.")
    named = {name: further.text(name) for name in further.names()}
    return named | {"default": default} if named and default else default
