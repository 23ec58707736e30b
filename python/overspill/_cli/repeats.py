"""Refusing a flag that is given twice, where the parser would keep only its last value."""

import collections
from typing import Any

from typer.core import TyperCommand

from .._native import Error
from .invocation import reporting_mistakes

_WORDS = "overspill.words"


class RefusingRepeats(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given = ctx.meta[_WORDS] = list(args)
        rest = super().parse_args(ctx, args)
        parser = self.make_parser(self.context_class(self, resilient_parsing=True))
        for flag, count in collections.Counter(parser.parse_args(list(given))[2]).items():
            if count == 1 or flag.multiple:
                continue
            so_far = (parser.parse_args(given[: end + 1])[0] for end in range(len(given)))
            values = list(dict.fromkeys(each[flag.name] for each in so_far if flag.name in each))
            if len(values) > 1:
                with reporting_mistakes():
                    raise Error(_message(flag, values))
        return rest


def words_typed(context: Any) -> list[str]:
    """Those after the command's name."""
    return list(context.meta[_WORDS])


def _message(flag: Any, values: list[Any]) -> str:
    name = flag.opts[0]
    if flag.secondary_opts:
        return f"{name} and {flag.secondary_opts[0]} are both given. Keep one."
    return f"{name} takes one value, and is given both {values[0]} and {values[1]}. Keep one."
