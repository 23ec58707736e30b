"""transformers' Trainer, with overspill's optimizer."""

from typing import Any

from .._adamw import AdamW
from .._native import Error
from .checkpoints import CheckpointingTrainer
from .deepspeed_trainer import ConfigurableTrainer
from .ranks import ShardingTrainer


class Trainer(ConfigurableTrainer, CheckpointingTrainer, ShardingTrainer):
    """The stock Trainer, whose optimizer is `overspill.AdamW` with the settings in `args`.

    `deepspeed`, a DeepSpeed config or its path, makes it offload and train as that config says.
    """

    @staticmethod
    def get_optimizer_cls_and_kwargs(args: Any, model: Any = None) -> tuple[Any, Any]:
        name = getattr(args.optim, "value", args.optim)
        if name not in ("adamw_torch", "adamw_torch_fused") or args.optim_args:
            raise Error(
                f"overspill.Trainer trains with AdamW, but optim is '{name}' with optim_args "
                f"{args.optim_args!r}. Leave both unset, or use transformers.Trainer."
            )
        betas = args.adam_beta1, args.adam_beta2
        return AdamW, {"lr": args.learning_rate, "betas": betas, "eps": args.adam_epsilon}
