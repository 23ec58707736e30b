"""Bad flags and damaged files get one message and status 2."""

import subprocess
import sys

import pytest

from cli_support import as_typed
from overspill._base.console import printable

TRAIN = "train model --data=data.jsonl --out=out"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{TRAIN} --lr 1e-3 --lr=1e-4", "--lr takes one value, and is given both 1e-3 and 1e-4"),
        (f"{TRAIN} --out other", "--out takes one value"),
        (f"{TRAIN} --packing --no-packing", "--packing and --no-packing are both given"),
        ("generate model --prompt a --prompt b", "--prompt takes one value"),
        ("plan model --batch 1 --batch 2 --batch 1", "--batch takes one value"),
        ("pack model --calibrate=a --out a --out b", "--out takes one value"),
        # These lose nothing, so the next mistake is reached.
        ("plan ./absent --batch=1 --batch 1 --json --json --disk=a --disk=b", "cannot find"),
    ],
)
def test_a_flag_that_is_given_twice_is_never_dropped(line, message):
    run = as_typed(*line.split())
    assert (run.exit_code, run.stdout) == (2, "")
    assert message in run.stderr


def test_control_characters_are_spelled_out_and_all_else_is_kept():
    kept = "café\u00a0👩\u200d💻 שלום\n\t"
    assert printable(kept) == kept
    assert printable("\x1b[2J\r\x07\x9b\u202e\udc80") == r"\x1b[2J\r\x07\x9b\u202e\udc80"


def test_what_libraries_print_is_text_too():
    script = (
        "import logging, warnings\n"
        "from overspill._base.console import keep_libraries_printable\n"
        "keep_libraries_printable()\n"
        "logging.error('a %s', chr(27)), warnings.warn('b ' + chr(27))\n"
        "raise ValueError('c ' + chr(27))"
    )
    shown = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert all(rf"{letter} \x1b" in shown for letter in "abc")
    assert "\x1b" not in shown
