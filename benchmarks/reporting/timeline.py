"""Draws a trace that was saved as JSON, as overspill.trace does when it is given a .png."""

import argparse
from pathlib import Path

from overspill._base.timeline import draw


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--title", default="")
    args = parser.parse_args()
    args.picture.write_bytes(draw(args.trace.read_text(), args.title))


if __name__ == "__main__":
    main()
