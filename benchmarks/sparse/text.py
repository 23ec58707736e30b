"""Writes calibration.jsonl and held-out.jsonl for the sparse benchmarks. They share no passage.

    python -m benchmarks.sparse.text OUT

The English comes from Debian's fortunes package and Python's language reference. A third of the
passages become prompts for T5's tasks, with responses that t5-small writes.
"""

import argparse
import json
import random
import re
from pathlib import Path
from pydoc_data.topics import topics

import transformers

FORTUNES = "education", "humorists", "law", "literature", "people", "politics", "science", "work"
TASKS = "translate English to German: ", "summarize: "
ROWS = {"calibration": 480, "held-out": 136}


def is_prose(text):
    letters = sum(character.islower() or character == " " for character in text)
    return 200 <= len(text) <= 600 and letters > 0.92 * len(text)


def passages(fortunes):
    texts = [part for topic in topics.values() for part in topic.split("\n\n")]
    for name in FORTUNES:
        texts += (fortunes / name).read_text(encoding="utf-8").split("\n%\n")
    cleaned = (" ".join(re.sub(r"\n\s+-- .*", "", text, flags=re.S).split()) for text in texts)
    # Both sources repeat passages, some with small changes.
    by_opening = {re.sub(r"\W", "", text.lower())[:40]: text for text in cleaned if is_prose(text)}
    chosen = sorted(by_opening.values())
    random.Random(0).shuffle(chosen)
    return chosen


def responses(prompts, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    ordered, written = sorted(prompts, key=len), {}
    for start in range(0, len(ordered), 32):
        batch = ordered[start : start + 32]
        inputs = tokenizer(batch, padding=True, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=64)
        written |= zip(batch, tokenizer.batch_decode(tokens, skip_special_tokens=True), strict=True)
    return written


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--fortunes", type=Path, default=Path("/usr/share/games/fortunes"))
    parser.add_argument("--writer", default="google-t5/t5-small", help="writes the responses")
    arguments = parser.parse_args()
    if not arguments.fortunes.is_dir():
        parser.error(f"there is no {arguments.fortunes}. Run: apt-get install fortunes")
    texts = passages(arguments.fortunes)[: sum(ROWS.values())]
    prompts = {text: TASKS[i % len(TASKS)] + text for i, text in enumerate(texts[::3])}
    written = responses(prompts.values(), arguments.writer)
    rows = [
        {"prompt": prompts[text], "completion": written[prompts[text]]}
        if text in prompts
        else {"text": text}
        for text in texts
    ]
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name, count in ROWS.items():
        taken, rows = rows[:count], rows[count:]
        lines = "".join(json.dumps(row) + "\n" for row in taken)
        (arguments.out / f"{name}.jsonl").write_text(lines, encoding="utf-8")
        print(f"{name}: {len(taken)} rows")


if __name__ == "__main__":
    main()
