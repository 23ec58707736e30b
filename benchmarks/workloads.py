"""The models and batches that the GPU benchmarks train. All weights and tokens are random."""

import torch
import transformers

VOCABULARY = 128_256
SHAPES = {  # Hidden size, layers, feed-forward size, heads, tied embeddings.
    "tiny": (256, 4, 512, 8, True),
    "1B": (2048, 16, 8192, 32, True),
    "3B": (3072, 28, 8192, 24, True),
    "8B": (4096, 32, 14336, 32, False),
}


def make_model(name: str) -> torch.nn.Module:
    """A bf16 Llama on the GPU, with the same weights on every call."""
    hidden, layers, feed_forward, heads, tied = SHAPES[name]
    config = transformers.LlamaConfig(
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
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model.train()


def make_batch(rows: int, length: int) -> torch.Tensor:
    """Every step sees this batch, so the loss falls, and a wrong update would show in it."""
    generator = torch.Generator().manual_seed(1)
    return torch.randint(VOCABULARY, (rows, length), generator=generator).cuda()
