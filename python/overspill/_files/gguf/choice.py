"""Choosing one model among the GGUF files of a folder or repository, by their names."""

import re
from collections.abc import Iterable

from ..._native import FormatError

_ENDING = re.compile(r"(-[0-9]{5}-of-[0-9]{5})?\.gguf\Z", re.IGNORECASE)
# Hidden files, vision encoders and the statistics that quantizing uses.
_NOT_A_MODEL = re.compile(r"(^|/)(\.|imatrix)|mmproj|\.imatrix\.gguf\Z", re.IGNORECASE)


def holds_other_weights(names: Iterable[str]) -> bool:
    return any("/" not in name and name.endswith((".safetensors", ".bin")) for name in names)


def models_among(names: Iterable[str]) -> dict[str, str]:
    """One file of each model, by the name that its shards share."""
    files = (name for name in names if _ENDING.search(name) and not _NOT_A_MODEL.search(name))
    # The shortest name wins: a whole file, or else the first shard.
    return {
        _ENDING.sub("", name): name
        for name in sorted(files, key=lambda name: (len(name), name), reverse=True)
    }


def choose(place: str, names: Iterable[str], tag: str | None, usual: str | None = None) -> str:
    """The file that `tag` is the name of, or a whole word in.

    With no tag it is the only model, or else the one with the `usual` tag.
    """
    names = list(names)
    if tag in names and _ENDING.search(tag):
        return tag
    models = models_among(names)
    if not models:
        raise FormatError(f"{place} has no GGUF model")
    if tag is None and len(models) == 1:
        return next(iter(models.values()))
    if (tag := tag or usual) is None:
        raise _undecided(place, "several GGUF models", models.values())
    word = re.escape(_ENDING.sub("", tag))
    # From the closest match to the loosest. "UD-Q4_K_M" is another mix of types than "Q4_K_M".
    for pattern in rf"(^|/){word}$", rf"(?<!UD)[-._ ]{word}$", rf"(^|[-._/ ]){word}($|[-./ ])":
        found = [file for model, file in models.items() if re.search(pattern, model, re.IGNORECASE)]
        if len(found) == 1:
            return found[0]
        if found:
            raise _undecided(place, f"several {tag} files", found)
    raise _undecided(place, f"no {tag} file", models.values())


def _undecided(place: str, has: str, files: Iterable[str]) -> FormatError:
    return FormatError(
        f"{place} has {has}. Put one of these after the model's name and a colon: "
        f"{', '.join(sorted(files))}"
    )
