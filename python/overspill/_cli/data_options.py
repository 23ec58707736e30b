"""The arguments that say which data to read."""

from typing import Annotated

from typer import Option

_DATA = "Data"
Data = Annotated[
    list[str],
    Option(
        metavar="PATH",
        help="Text or conversations: a file (text, JSON, CSV, TSV or Parquet, gzipped or not), a "
        "folder, or a pattern in quotes. Repeat it for more.",
        rich_help_panel=_DATA,
    ),
]
TextField = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="The field that holds the text or the messages, if it is none of the usual ones.",
        rich_help_panel=_DATA,
    ),
]
PromptField = Annotated[
    list[str] | None,
    Option(
        metavar="NAME",
        help="The field that holds the question, with --answer-field. Repeat it to join several.",
        rich_help_panel=_DATA,
    ),
]
AnswerField = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="The field that holds the answer, with --prompt-field.",
        rich_help_panel=_DATA,
    ),
]
EvalData = Annotated[
    list[str] | None,
    Option(
        metavar="PATH|FRACTION",
        help="Data to evaluate on, given like --data, or the share of --data to hold out.",
        rich_help_panel=_DATA,
    ),
]
AcceptNewTokens = Annotated[
    bool,
    Option(
        "--accept-new-tokens",
        help="With --resume, go on even if the data now gives other tokens than it did.",
        rich_help_panel=_DATA,
    ),
]
