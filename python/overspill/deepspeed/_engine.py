"""What `initialize` returns: DeepSpeed's engine, as calls on an offloaded model."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .._checkpoint.resume import resume
from .._checkpoint.save import save
from .._native import Error, FormatError
from .._optim.settings import parameters_of
from .._sharding.devices import local_rank
from .._sharding.roles import gathered
from .._sharding.weight import unbroken_if_sharded
from . import _checkpoints as checkpoints
from ._accumulator import Accumulator, direct_backward_error, zero_missing_gradients
from ._configured import Configured
from ._loader import make_loader
from ._loss_scale import LossScale
from ._model import cast_inputs
from ._settings import Settings

_COUNTERS = ("global_steps", "global_samples", "skipped_steps")


class DeepSpeedEngine(Configured):
    """Made by `initialize`. Attributes that it lacks, such as `generate`, are the model's."""

    def __init__(
        self,
        module: nn.Module,
        device: torch.device,
        optimizer: Any,
        lr_scheduler: Any,
        collate_fn: Callable[..., Any] | None,
        settings: Settings,
    ) -> None:
        super().__init__(settings)
        self.module = module
        self.device = device
        self.local_rank = local_rank() if self.world_size > 1 else device.index or 0
        self.optimizer = self.basic_optimizer = optimizer
        self.lr_scheduler = lr_scheduler
        self.collate_fn = collate_fn
        self.training_dataloader: Any = None
        self.global_steps = self.global_samples = self.skipped_steps = self.micro_steps = 0
        self._accumulator = Accumulator(module, hides=settings.stage >= 2)
        self._loss_scale = LossScale(settings.scaling)
        self._boundary: bool | None = None
        self._gradient_norm: float | None = None
        self._step_applied = self._in_no_sync = False
        if optimizer is not None:
            optimizer.register_step_pre_hook(self._accumulator.refuse_direct_step)
            self._show_on_optimizer(overflowed=False)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if self._settings.casts_inputs:
            inputs = cast_inputs(inputs, torch.float16)
        # As in DeepSpeed, the config overrides any autocast around the call.
        dtype = torch.bfloat16 if self._settings.autocast_bf16 else None
        with torch.autocast(self.device.type, dtype, enabled=dtype is not None):
            return self.module(*inputs, **kwargs)

    def backward(
        self, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> torch.Tensor:
        """Adds the gradient of the loss over the steps of accumulation, and returns that part."""
        self._require_optimizer()
        scaled = loss / self._settings.accumulation if scale_wrt_gas else loss
        with self._unbroken("engine.backward"):
            self._accumulator.add(scaled * self._loss_scale.value, retain_graph)
        return scaled

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes inside add to the next update. Their mean is the same, taken at once."""
        outer, self._in_no_sync = self._in_no_sync, True
        try:
            yield
        finally:
            self._in_no_sync = outer

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Call it after every micro-batch. At a boundary it clips, updates, zeroes, schedules."""
        self._require_optimizer()
        if self._in_no_sync:
            raise Error("engine.step() was called inside no_sync. Call it after the block.")
        with self._unbroken("engine.step"):
            self._step_applied = False
            if self.is_gradient_accumulation_boundary() or not self._settings.counts_micro_batches:
                self._update(lr_kwargs or {})
            self.micro_steps += 1

    def _unbroken(self, what: str) -> contextlib.AbstractContextManager[None]:
        """Or Ctrl-C could leave the ranks with different counts, rates and hidden gradients."""
        return unbroken_if_sharded(self.module.parameters(), what)

    def _update(self, lr_kwargs: dict[str, Any]) -> None:
        settings = self._settings
        passes = self._accumulator.finish()
        parameters = parameters_of(self.optimizer)
        needs_scaling = settings.accumulation > 1 or self._loss_scale.value != 1
        if not passes and needs_scaling and any(p.grad is not None for p in parameters):
            raise direct_backward_error()
        zero_missing_gradients(parameters)
        norm = self._loss_scale.unscale_and_clip(parameters, settings.clip)
        self._step_applied = math.isfinite(norm)
        if self._step_applied:
            self._gradient_norm = norm
            self.optimizer.step()
            self._advance_schedule(lr_kwargs)
        else:
            self.skipped_steps += 1
            if not settings.scaling.dynamic:  # Which finds its level by overflowing.
                message = f"Step {self.global_steps + 1} is skipped: its gradient is not finite."
                warnings.warn(message, stacklevel=3)
        self.zero_grad()
        self.optimizer.zero_grad()
        self.global_steps += 1
        micro_batches = settings.accumulation if settings.counts_micro_batches else passes
        self.global_samples += settings.micro_batch * micro_batches * self.world_size
        self._loss_scale.update(overflowed=not self._step_applied)
        self._show_on_optimizer(overflowed=not self._step_applied)

    def _advance_schedule(self, lr_kwargs: dict[str, Any]) -> None:
        if self.lr_scheduler is None:
            return
        if self.global_steps > self.skipped_steps:
            self.lr_scheduler.step(**lr_kwargs)
            return
        # The first time, PyTorch checks that the optimizer has stepped, but ours stood in for it.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")
            self.lr_scheduler.step(**lr_kwargs)

    def _show_on_optimizer(self, overflowed: bool) -> None:
        """Where scripts look for them."""
        scale = self._loss_scale.value
        vars(self.optimizer).update(cur_scale=scale, loss_scale=scale, overflow=overflowed)

    def _require_optimizer(self) -> None:
        if self.optimizer is None:
            raise Error(
                f"training needs an optimizer. Add an optimizer block to {self._settings.name}, or "
                "pass one to initialize."
            )

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the next `step` updates the weights."""
        if self._boundary is not None:
            return self._boundary
        settings = self._settings
        return settings.counts_micro_batches and (self.micro_steps + 1) % settings.accumulation == 0

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        """Holds until it is called again."""
        self._boundary = is_boundary

    def get_global_grad_norm(self) -> float | None:
        """Of the last update that was made, before clipping."""
        return self._gradient_norm

    def was_step_applied(self) -> bool:
        return self._step_applied

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups] if self.optimizer else []

    def get_mom(self) -> list[Any]:
        groups = self.optimizer.param_groups if self.optimizer else []
        return [group.get("betas", group.get("momentum", 0.0)) for group in groups]

    def deepspeed_io(
        self,
        dataset: Any,
        batch_size: int | None = None,
        route: str = "train",
        pin_memory: bool = True,
        data_sampler: Any = None,
        collate_fn: Callable[..., Any] | None = None,
        num_local_io_workers: int | None = None,
    ) -> Any:
        """A loader of this rank's rows. Its batches are not pinned."""
        return make_loader(
            dataset,
            batch_size or self._settings.micro_batch,
            collate_fn or self.collate_fn,
            self._settings.drop_last,
            shuffles=route not in ("eval", "predict"),
            sampler=data_sampler,
            workers=num_local_io_workers or 0,
        )

    def empty_partition_cache(self) -> None:
        """Frees what PyTorch has cached. The budgets decide which weights stay on the GPU."""
        torch.cuda.empty_cache()

    def destroy(self) -> None:
        """Lets go of the gradients and the optimizer. The model can still be run."""
        self._accumulator.finish()
        self.zero_grad()
        self.optimizer = self.basic_optimizer = self.lr_scheduler = None

    def module_state_dict(
        self,
        destination: Any = None,
        prefix: str = "",
        keep_vars: bool = False,
        exclude_frozen_parameters: bool = False,
    ) -> dict[str, Any]:
        state: dict[str, Any] = self.module.state_dict(
            destination=destination, prefix=prefix, keep_vars=keep_vars
        )
        for name, parameter in self.module.named_parameters(remove_duplicate=False):
            if exclude_frozen_parameters and not parameter.requires_grad:
                state.pop(prefix + name, None)
        return state

    def _zero3_consolidated_16bit_state_dict(
        self, exclude_frozen_parameters: bool = False
    ) -> dict[str, Any] | None:
        """Private in DeepSpeed, but scripts call it. Only rank 0 gets the weights."""
        state = self.module_state_dict(exclude_frozen_parameters=exclude_frozen_parameters)
        return state if self.global_rank == 0 else None

    def save_checkpoint(
        self,
        save_dir: checkpoints.Folder,
        tag: object = None,
        client_state: dict[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """`overspill.save` into `save_dir/tag`. Frozen weights are always included."""
        tag = f"global_step{self.global_steps}" if tag is None else str(tag)
        extra = {
            "counters": {name: getattr(self, name) for name in _COUNTERS},
            "loss_scale": self._loss_scale.state_dict(),
            "lr_scheduler": self.lr_scheduler.state_dict() if self.lr_scheduler else None,
            "client_state": client_state or {},
        }
        with gathered():
            save(Path(save_dir, tag), self.module, self.optimizer, extra=extra)
            if save_latest:
                checkpoints.write_latest(save_dir, tag)
        return True

    def load_checkpoint(
        self,
        load_dir: checkpoints.Folder,
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
    ) -> tuple[str, dict[str, Any]] | tuple[None, None]:
        """Returns the checkpoint's path and client state, or two Nones if nothing was saved yet.

        The weights must match the model's, whatever `load_module_strict` says.
        """
        if (path := checkpoints.find(load_dir, tag)) is None:
            warnings.warn(f"{load_dir} has no file 'latest', so nothing is loaded.", stacklevel=2)
            return None, None
        optimizer = self.optimizer if load_optimizer_states and not load_module_only else None
        with self._unbroken("engine.load_checkpoint"):
            return str(path), self._load(
                path, optimizer, load_lr_scheduler_states, load_module_only
            )

    def _load(self, path: Path, optimizer: Any, with_schedule: bool, module_only: bool) -> Any:
        """Returns the client state."""
        # A part-finished accumulation belongs to the weights that are being replaced.
        self._accumulator.finish()
        self.zero_grad()
        self.micro_steps -= self.micro_steps % self._settings.accumulation
        extra = resume(path, self.module, optimizer) or {}
        if module_only:
            return extra.get("client_state", {})
        if "counters" not in extra:
            raise FormatError(f"{path} is not from save_checkpoint. Pass load_module_only=True.")
        for name in _COUNTERS:
            setattr(self, name, extra["counters"][name])
        if with_schedule and self.lr_scheduler and extra["lr_scheduler"] is not None:
            self.lr_scheduler.load_state_dict(extra["lr_scheduler"])
        if self.optimizer is not None:
            self._loss_scale.load_state_dict(extra["loss_scale"])
            self._show_on_optimizer(overflowed=False)
        return extra["client_state"]

    def save_16bit_model(
        self,
        save_dir: checkpoints.Folder,
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Writes the model's `state_dict` in its own dtype, for `torch.load`."""
        path = Path(save_dir, save_filename)
        checkpoints.save_weights(self.module, path, exclude_frozen_parameters)
        return True

    save_fp16_model = save_16bit_model
