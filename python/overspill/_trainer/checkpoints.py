"""Trainer's checkpoints, with the optimizer's state written by `overspill.save`."""

import json
import re
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.trainer_utils import rotate_checkpoints

from .._base.saves import pending_folder
from .._checkpoint import live, manifest, tree
from .._checkpoint.resume import resume
from .._checkpoint.save import save
from .._models.save_pretrained import copy_card
from .._native import Error, sync_path
from .._pickling import OnlyForOurTrainer
from .._sharding.roles import gathered, on_first
from .._sharding.weight import order_of

_STATE = "trainer_state.json"  # Written last, so it marks a checkpoint as complete.
_REPLACED = "replaced-"


class CheckpointingTrainer(transformers.Trainer):
    model: Any
    optimizer: Any
    lr_scheduler: Any
    _is_training = False

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True:
            folder = Path(self.args.output_dir or "")
            _put_back_replaced(folder)
            complete = [path for path in _checkpoints(folder) if _is_complete(path)]
            if not complete:  # Scripts catch the stock Trainer's ValueError.
                raise ValueError(f"No valid checkpoint found in output directory ({folder})")
            resume_from_checkpoint = str(complete[-1])
        elif resume_from_checkpoint:
            _require_complete(Path(resume_from_checkpoint))
        self._is_training = True
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self._is_training = False

    @property
    def _is_replicated(self) -> bool:
        """Whether there are several ranks, each with a whole model of its own."""
        return self.args.world_size > 1 and order_of(self.model.parameters()) is None

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        if self._is_replicated:
            super()._save_checkpoint(model, trial)
            return
        folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        _make_way(folder)
        limit, self.args.save_total_limit = self.args.save_total_limit, None
        try:
            super()._save_checkpoint(model, trial)
        finally:
            self.args.save_total_limit = limit
        _conclude(folder, limit, self.state.best_model_checkpoint)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if not self.args.should_save:
            super()._save(output_dir, state_dict)
            return
        folder = Path(output_dir or self.args.output_dir or "")
        with pending_folder(folder) as pending:
            copy_card(folder, pending)
            super()._save(str(pending), state_dict)

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        # Only the state that marks it as complete is still to come.
        on_first(_sync_files)(Path(output_dir))

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        extra = {"lr_scheduler": self.lr_scheduler.state_dict()}
        if self._is_replicated or not _needs_no_pickle(extra):
            with gathered():
                super()._save_optimizer_and_scheduler(output_dir)
            return
        # Given no model, `save` holds only the optimizer's weights, and so copies no frozen ones.
        model = self.model if _frozen_weights_are_as_loaded(self.model) else nn.Module()
        on_first(save)(output_dir, model, self.optimizer, extra)
        _turn_away_the_stock_trainer(Path(output_dir))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        # Otherwise the weights come with the optimizer's state, within the budgets.
        if not (self._is_training and _holds_the_model(resume_from_checkpoint)):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None and Path(checkpoint, live.FILE_NAME).is_file():
            model = self.model if _holds_the_model(checkpoint) else nn.Module()
            extra = resume(checkpoint, model, self.optimizer)
            self.lr_scheduler.load_state_dict(extra["lr_scheduler"])
        elif checkpoint is None or _has_stock_state(Path(checkpoint)):
            super()._load_optimizer_and_scheduler(checkpoint)
        else:
            warnings.warn(
                f"{checkpoint} has no optimizer state, so it and the schedule start again.",
                stacklevel=2,
            )


def _sync_files(folder: Path) -> None:
    """transformers and PEFT do not sync what they write."""
    for path in (*filter(Path.is_file, folder.iterdir()), folder):
        sync_path(path)


@on_first
def _make_way(folder: Path) -> None:
    # What is there under this name stays whole, and apart, until it has been replaced.
    _put_back_replaced(folder.parent)
    if _is_complete(folder):
        folder.rename(folder.with_name(_REPLACED + folder.name))
    # Nor may what an unfinished one left pass for part of this.
    for name in (_STATE, live.FILE_NAME, "optimizer.pt", "scheduler.pt"):
        (folder / name).unlink(missing_ok=True)


@on_first
def _turn_away_the_stock_trainer(folder: Path) -> None:
    """Unless it finds both files, it resumes with fresh moments and a fresh schedule."""
    for name in ("optimizer.pt", "scheduler.pt"):
        torch.save(OnlyForOurTrainer(), folder / name)


def _has_stock_state(folder: Path) -> bool:
    return any(
        path.is_dir() or not OnlyForOurTrainer.is_in(path) for path in folder.glob("optimizer*")
    )


@on_first
def _conclude(folder: Path, limit: int | None, best: str | None) -> None:
    run = folder.parent
    _sync_files(folder)
    sync_path(run)
    shutil.rmtree(folder.with_name(_REPLACED + folder.name), ignore_errors=True)
    if limit is not None and limit > 0:
        # Rotation would count a partial folder, and could keep it in place of a complete one.
        for path in _checkpoints(run):
            if not _is_complete(path):
                shutil.rmtree(path, ignore_errors=True)
        rotate_checkpoints(str(run), limit, best, use_mtime=True)


def _checkpoints(run: Path) -> list[Path]:
    """Complete or not, in the order of their steps."""
    found = (path for path in run.glob("checkpoint-*") if path.is_dir())
    numbered = [path for path in found if re.fullmatch(r"checkpoint-[0-9]+", path.name)]
    return sorted(numbered, key=lambda path: int(path.name.partition("-")[2]))


@on_first
def _put_back_replaced(run: Path) -> None:
    """Undoes any replacement of a checkpoint that did not finish."""
    for earlier in list(run.glob(f"{_REPLACED}checkpoint-*")):
        folder = run / earlier.name.removeprefix(_REPLACED)
        if _is_complete(folder):
            shutil.rmtree(earlier)
        else:
            shutil.rmtree(folder, ignore_errors=True)
            earlier.rename(folder)


def _require_complete(folder: Path) -> None:
    """`get_last_checkpoint` names the newest folder, whether or not its save was finished."""
    _put_back_replaced(folder.parent)
    if folder.is_dir() and not _is_complete(folder):
        raise ValueError(
            f"{folder} is not a complete checkpoint: it has no whole {_STATE}. To resume from the "
            "last complete one, pass resume_from_checkpoint=True."
        )


def _is_complete(folder: Path) -> bool:
    try:
        json.loads((folder / _STATE).read_bytes())
    except (FileNotFoundError, ValueError):
        return False
    return True


def _needs_no_pickle(value: Any) -> bool:
    try:
        tree.encode(value, "", lambda *_: 0)
    except Error:
        return False
    return True


def _frozen_weights_are_as_loaded(model: nn.Module) -> bool:
    frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]
    live.settle(frozen)
    return all(held and held[0].is_as_loaded() for held in map(live.held_in_engine, frozen))


def _holds_the_model(folder: str) -> bool:
    return Path(folder, live.FILE_NAME).is_file() and not all(
        name.startswith(live.OUTSIDE) for name in manifest.read(folder).model
    )
