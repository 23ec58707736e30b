"""DeepSpeed's layout of checkpoints: a folder for each tag, and a file that names the latest."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

from .._base.drafts import drafting
from .._native import FormatError, StorageError
from .._sharding.roles import on_first

Folder = str | os.PathLike[str]


@on_first
def write_latest(folder: Folder, tag: str) -> None:
    with _replacing(Path(folder, "latest")) as draft:
        draft.write_text(tag, encoding="utf-8")


def find(folder: Folder, tag: object) -> Path | None:
    """The tag's folder, or without a tag the latest one's, if anything has been saved."""
    if tag is None:
        latest = Path(folder, "latest")
        try:
            tag = latest.read_text(encoding="utf-8-sig").strip()
        except FileNotFoundError:
            return None
        except (OSError, UnicodeDecodeError) as error:
            raise FormatError(f"cannot read {latest}: {error}. Pass the tag.") from None
    path = Path(folder, str(tag))
    if any(path.glob("*_model_states.pt")):
        raise FormatError(
            f"{path} was saved by DeepSpeed, whose checkpoints overspill cannot read. Extract the "
            "weights with the zero_to_fp32.py beside it, and load them into the model."
        )
    return path


@on_first
def save_weights(module: nn.Module, path: Path, exclude_frozen: bool) -> None:
    """One file for `torch.load`, which needs no overspill to read."""
    parameters = dict(module.named_parameters(remove_duplicate=False))
    state = module.state_dict()
    first_names: dict[nn.Parameter, str] = {}
    for name, parameter in parameters.items():
        if exclude_frozen and not parameter.requires_grad:
            state.pop(name, None)
        elif name in state:  # Tied weights are written once.
            state[name] = state[first_names.setdefault(parameter, name)]
    with _replacing(path) as draft, draft.open("wb") as file:
        torch.save(state, file)


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """Gives a file to write, which takes the place of `path` only once it is whole."""
    try:
        with drafting(path.parent) as folder:
            yield (draft := folder / path.name)
            with draft.open("rb") as file:
                os.fsync(file.fileno())
            # One file needs only a rename, which is atomic even where there are no links.
            draft.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as the latter.
        raise StorageError(f"cannot write {path}: {error}") from error
