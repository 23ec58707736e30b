"""A kept cache gives the scores of a pass over the whole prompt, or is not used."""

import pytest
import torch
import transformers as hf

from generate_support import lively
from overspill._jobs.generate.kept_cache import KeptCache
from overspill._models.cutting import ARCHITECTURES
from overspill._models.language_classes import language_classes
from tests.long.tiny_configs import tiny_config

SETTINGS = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}


def reply(model, prompt, **cache):
    tokens = torch.tensor([prompt])
    mask = torch.ones_like(tokens)
    cache |= {"attention_mask": mask, "use_cache": True, "eos_token_id": None}
    return model.generate(tokens, **SETTINGS, **cache)


def is_reused(model, first, kept_length, added):
    """After a prompt of `first` tokens, for one that has `kept_length` of those and the reply."""
    kept, prompt = KeptCache(model.eval()), list(range(10, 10 + first))
    kept.keep(outputs := reply(model, prompt), prompt)
    prompt = outputs.sequences[0, :kept_length].tolist() + list(range(70, 70 + added))
    cache = kept.take(prompt)
    scores = reply(model, prompt, **cache).logits
    torch.testing.assert_close(scores, reply(model, prompt).logits, rtol=1e-4, atol=1e-5)
    return bool(cache)


@pytest.mark.parametrize("model_type", sorted(ARCHITECTURES))
def test_each_listed_architecture(model_type):
    config = tiny_config(model_type)
    text = config.get_text_config()
    for name in ("sliding_window", "attention_chunk_size", "window_size"):
        if getattr(text, name, None):
            setattr(text, name, 8)
    model = language_classes(config)[0](config)
    assert is_reused(model, first=9, kept_length=12, added=4)
    assert is_reused(model, first=4, kept_length=3, added=8)


def test_a_window_that_has_moved_on_cannot_go_back():
    model = lively(hf.MistralConfig, sliding_window=8)
    assert [is_reused(model, first, 3, 4) for first in (5, 6)] == [True, False]


@pytest.mark.parametrize(
    ("first", "added", "long", "dynamic"),
    [(8, 4, True, True), (8, 6, False, False), (15, 4, False, False), (17, 4, True, False)],
    ids=["short", "the prompt crosses", "the reply crosses", "long"],
)
def test_frequencies_that_change_with_the_length(first, added, long, dynamic):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 16}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    assert is_reused(lively(rope_parameters=rope), first, first + 3, added) == long
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    model, prompt = lively(rope_parameters=rope, max_position_embeddings=16), [10] * first
    (kept := KeptCache(model)).keep(outputs := reply(model, prompt), prompt)
    assert bool(kept.take(outputs.sequences[0].tolist() + [70] * added)) == dynamic


def test_attention_that_looks_ahead_is_computed_again():
    model = lively(hf.Gemma3TextConfig, head_dim=16, use_bidirectional_attention=True)
    assert not is_reused(model, 5, 8, 4)
    assert not is_reused(lively(is_causal=False), 5, 8, 4)


def test_an_architecture_that_is_not_listed_is_computed_again():
    assert not is_reused(lively(hf.DogeConfig), 5, 8, 4)
