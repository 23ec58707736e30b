"""The models and batches that the GPU benchmarks train. All weights and tokens are random."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn

WEIGHT_DECAY = 0.01
VOCABULARY = 128_256
SHAPES = {  # Hidden size, layers, feed-forward size, heads, tied embeddings.
    "tiny": (256, 4, 512, 8, True),
    "1B": (2048, 16, 8192, 32, True),
    "3B": (3072, 28, 8192, 24, True),
    "8B": (4096, 32, 14336, 32, False),
    "16B": (5120, 54, 13824, 40, False),
}


def config_of(model: str) -> Any:
    hidden, layers, feed_forward, heads, tied = SHAPES[model]
    return transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=hidden,
        num_hidden_layers=layers,
        intermediate_size=feed_forward,
        num_attention_heads=heads,
        num_key_value_heads=8,
        tie_word_embeddings=tied,
        max_position_embeddings=8192,
        use_cache=False,
    )


class System(NamedTuple):
    # Takes a step's micro-batches, and returns the loss and the gradient norm.
    step: Callable[[list[torch.Tensor]], tuple[torch.Tensor, Any]]
    finish: Callable[[], Any] = lambda: None  # Waits for deferred work, and may return a report.
    traced: Any = None  # The model, if overspill can trace it.


@dataclasses.dataclass(frozen=True)
class Job:
    """What every system trains. Random weights give the same model on each call."""

    model: str
    rows: int  # In a step.
    length: int
    accumulate: int
    chunked: bool
    lora_rank: int
    clip: float
    lr: float

    def make_model(self, device: str = "cuda") -> Any:
        """A bf16 Llama, ready for `finish_model` once it has been offloaded."""
        config = config_of(self.model)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
        torch.manual_seed(0)
        for parameter in model.parameters():
            values = torch.ones_like(parameter, device="cuda")
            if values.dim() > 1:
                values.normal_(std=0.02)
            torch.utils.swap_tensors(parameter, nn.Parameter(values.to(device)))
        model.gradient_checkpointing_enable({"use_reentrant": False})
        return model.train()

    def finish_model(self, model: Any) -> Any:
        if self.chunked:
            import overspill

            overspill.chunked_loss(model)
        if not self.lora_rank:
            return model
        import peft

        torch.manual_seed(0)
        config = peft.LoraConfig(r=self.lora_rank, target_modules="all-linear")
        return peft.get_peft_model(model, config, autocast_adapter_dtype=False)

    def make_batches(self) -> list[torch.Tensor]:
        """Every step sees these, so the loss falls, and a wrong update would show in it."""
        generator = torch.Generator().manual_seed(1)
        tokens = torch.randint(VOCABULARY, (self.rows, self.length), generator=generator)
        return list(tokens.cuda().chunk(self.accumulate))


def accumulate(model: nn.Module, batches: list[torch.Tensor]) -> torch.Tensor:
    """Leaves the gradient of the mean loss, and returns that loss."""
    losses = []
    for tokens in batches:
        loss = model(input_ids=tokens, labels=tokens).loss / len(batches)
        loss.backward()
        losses.append(loss.detach())
    return torch.stack(losses).sum()
