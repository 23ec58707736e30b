"""Finding the files that a flag's files, folders and patterns stand for."""

import glob
import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from .._native import FormatError

JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
TABLE_SUFFIXES = {".csv", ".tsv", ".tab"}
_ROW_SUFFIXES = {*JSON_SUFFIXES, *TABLE_SUFFIXES, ".parquet"}
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e)(\.md|\.txt)?|dataset_(infos?|dict)\.json|_success|thumbs\.db|desktop\.ini",
    re.IGNORECASE,
)
_HELD_OUT_SPLITS = {"test", "val", "valid", "validation", "dev", "eval"}


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def summary(files: list[Path]) -> str:
    return str(files[0]) if len(files) == 1 else f"{files[0]} to {files[-1]} ({len(files):,} files)"


def find_files(flag: str, given: Iterable[str], others: Collection[Path] = ()) -> list[Path]:
    """In the order given, and by name within a folder or pattern.

    Those leave out `others`, which are files or folders that have another use.
    """
    files, taken = [], {path.resolve() for path in others}
    for name in map(os.path.expanduser, given):
        if os.path.isfile(name):
            files.append(Path(name))
            continue
        is_folder = os.path.isdir(name)
        matches = [name] if is_folder else glob.glob(name, recursive=True)
        found = sorted({path for match in matches for path in _within(Path(match), flag, taken)})
        if not is_folder:
            found = [path for path in found if taken.isdisjoint(path.resolve().parents)]
        if not found:
            raise FormatError(
                f"{flag} names {name}, which "
                + ("holds no data" if is_folder else "is not a file or folder, and matches none")
            )
        if is_folder:
            _check_is_one_set(flag, Path(name), found)
        files += found
    return files


def _within(path: Path, flag: str, taken: set[Path]) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise FormatError(f"cannot read {error.filename} ({flag}): {error.strerror}")

    if not path.is_dir():
        if path.exists() and not path.is_file():
            raise FormatError(
                f"{flag} names {path}, which is a pipe or device. Data is read more than once, so "
                "save it to a file."
            )
        if not _ABOUT_THE_DATA.fullmatch(path.name) and path.resolve() not in taken:
            yield path
        return
    for folder, inner, names in os.walk(path, onerror=refuse, followlinks=True):
        real = Path(folder).resolve()
        inner[:] = [
            name
            for name in inner
            if not name.startswith(".")
            and (real / name).resolve() not in {*taken, real, *real.parents}
        ]
        for name in (name for name in names if not name.startswith(".")):
            yield from _within(Path(folder, name), flag, taken)


def _check_is_one_set(flag: str, folder: Path, files: list[Path]) -> None:
    """Any file can be read as text, so a script beside the data would be learned too."""
    suffixes = {suffix_of(path) for path in files}
    known = {".txt", *(_ROW_SUFFIXES if suffixes & _ROW_SUFFIXES else [".md"])}
    words = {
        path: set(re.findall("[a-z]+", str(path.relative_to(folder)).lower())) for path in files
    }
    training = next((path for path in files if "train" in words[path]), None)
    for path in files:
        if suffix_of(path) not in known:
            doubt = "may not be data"
        elif training and "train" not in words[path] and words[path] & _HELD_OUT_SPLITS:
            doubt = f"seems to be of another split than {training.name}"
        else:
            continue
        raise FormatError(
            f"{flag} names a folder that holds {path}, which {doubt}. Choose the files with a "
            f"pattern in quotes, such as '{folder}/{'train' * bool(training)}*{files[0].suffix}'."
        )
