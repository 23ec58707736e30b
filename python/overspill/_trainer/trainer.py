"""transformers' Trainer, with overspill's optimizer."""

import warnings
from typing import Any

from .._native import Error
from .._optim.adamw import AdamW
from .._runtime.tracker import find_tracker
from .checkpoints import CheckpointingTrainer
from .deepspeed_trainer import ConfigurableTrainer
from .ranks import ShardingTrainer
from .weights import ReloadingTrainer

# bitsandbytes' kinds differ only in how they save memory, which the budgets do here.
_ADAMW = {"adamw_torch", "adamw_torch_fused"}
_ADAMW |= {"paged_adamw_32bit", "paged_adamw_8bit", "adamw_8bit", "adamw_bnb_8bit"}


class Trainer(ConfigurableTrainer, CheckpointingTrainer, ReloadingTrainer, ShardingTrainer):
    """The stock Trainer, whose optimizer is `overspill.AdamW` with the settings in `args`.

    `deepspeed`, a DeepSpeed config or its path, makes it offload and train as that config says.
    """

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._keep_to_one_card()
        return super().train(*args, **kwargs)

    def _keep_to_one_card(self) -> None:
        """The stock Trainer would make the batch larger for each card, and use DataParallel."""
        if self.args.n_gpu > 1 and any(map(find_tracker, self.model.parameters())):
            warnings.warn(
                f"overspill.Trainer uses one of the {self.args.n_gpu} cards that it sees. To use "
                "them all, start the script with torchrun.",
                stacklevel=3,
            )
            self.args._n_gpu = 1
            self._train_batch_size = self.args.train_batch_size

    @staticmethod
    def get_optimizer_cls_and_kwargs(args: Any, model: Any = None) -> tuple[Any, Any]:
        name = getattr(args.optim, "value", args.optim)
        if name not in _ADAMW or args.optim_args:
            raise Error(
                f"overspill.Trainer trains with AdamW, but optim is '{name}' with optim_args "
                f"{args.optim_args!r}. Leave both unset, or use transformers.Trainer."
            )
        betas = args.adam_beta1, args.adam_beta2
        return AdamW, {"lr": args.learning_rate, "betas": betas, "eps": args.adam_epsilon}
