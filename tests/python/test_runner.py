"""A runner gives each sequence the logits that plain transformers gives it alone."""

import pytest
import torch
import transformers as hf

from generate_support import HYBRID, lively
from overspill._models.batch.runner import Runner, Step

PROMPTS = [list(range(10, 10 + count)) for count in (5, 40, 1)]


def plain_logits(model, prompt, count):
    tokens = torch.tensor([prompt], device=model.device)
    settings = {"return_dict_in_generate": True, "output_logits": True, "eos_token_id": None}
    mask = torch.ones_like(tokens)
    outputs = model.generate(tokens, attention_mask=mask, max_new_tokens=count, **settings)
    return torch.cat(outputs.logits)


def run(runner, prompts, count):
    """The logits of greedy replies, by prompt."""
    sequences = [runner.open(prompt) for prompt in prompts]
    new = [prompt[each.length :] for prompt, each in zip(prompts, sequences, strict=True)]
    rows = []
    for _ in range(count):
        rows.append(runner.advance(list(map(Step, sequences, new))).last)
        new = rows[-1].argmax(-1, keepdim=True).tolist()
    for sequence in sequences:
        runner.close(sequence)
    return torch.stack(rows, 1)


def assert_right(runner, plain, prompts=PROMPTS, count=4):
    expected = torch.stack([plain_logits(plain, prompt, count) for prompt in prompts])
    found = run(runner, prompts, count).to(expected.device)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=2e-4)


@pytest.mark.parametrize(
    ("kind", "settings"), [(hf.LlamaConfig, {}), (hf.MambaConfig, {}), (hf.Lfm2Config, HYBRID)]
)
def test_any_state(kind, settings):
    model = lively(kind, **settings).eval()
    assert_right(Runner(model), model)
