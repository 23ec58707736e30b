"""How well a pretrained model's next experts can be guessed from the input of the layer before.

A split pass has the cores fetch its likeliest guesses ahead. This makes the same guesses in plain
PyTorch, for a question and its greedy answer.
"""

import argparse
import itertools
from typing import Any

import torch
import transformers

from .models import real_prompt


def routing_of(model: Any, tokens: torch.Tensor) -> list[tuple[torch.Tensor, ...]]:
    """For each layer of experts: its router, its inputs and its choices."""
    layers = []
    for path, module in model.named_modules():
        if path.endswith(".experts"):
            parent = model.get_submodule(path.removesuffix(".experts"))
            shape = len(module.down_proj), model.config.hidden_size
            (router,) = (each for each in parent.parameters() if each.shape == shape)
            module.register_forward_pre_hook(lambda _, a, r=router: layers.append((r, *a[:2])))
    model(tokens)
    return layers


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--tokens", type=int, default=256, help="of the answer")
    args = parser.parse_args()
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    prompt = torch.tensor([real_prompt(transformers.AutoTokenizer.from_pretrained(args.model))])
    tokens = model.generate(prompt, max_new_tokens=args.tokens, do_sample=False)
    layers, hits = routing_of(model, tokens), []
    for (_, inputs, _), (router, _, choices) in itertools.pairwise(layers):
        guesses = (inputs @ router.T).topk(choices.shape[1]).indices
        hits.append((guesses[:, :, None] == choices[:, None]).any(2)[prompt.numel() :])
    by_rank = torch.cat(hits).float().mean(0)
    print(
        f"{by_rank.mean():.0%} of the guesses are right. By rank:", *map("{:.0%}".format, by_rank)
    )


if __name__ == "__main__":
    main()
