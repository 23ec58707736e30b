"""DeepSpeed's layout of checkpoints: a folder for each tag, and a file that names the latest."""

import os
from pathlib import Path

import torch
from torch import nn

from .._base.saves import replace_file
from .._native import FormatError, StorageError
from .._sharding.roles import on_first

Folder = str | os.PathLike[str]


@on_first
def write_latest(folder: Folder, tag: str) -> None:
    replace_file(Path(folder, "latest"), tag.encode())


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
    try:
        replace_file(path, lambda file: torch.save(state, file))
    except RuntimeError as error:  # That is how torch.save reports a full disk.
        raise StorageError(f"cannot write to {path}: {error}") from error
