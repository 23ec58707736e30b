"""Continuous batching and sampling, against plain transformers with one prompt at a time."""

import copy
import dataclasses
import random
import warnings

import pytest
import torch
import transformers as hf

import overspill
from conftest import needs_gpu
from generate_support import TOKENIZER, lively
from overspill._jobs.batching.requests import Request, Sampling
from overspill._jobs.batching.sampler import Sampler, _narrowed
from overspill._jobs.batching.scheduler import NotFiniteError, Scheduler
from overspill._models.batch.runner import Logits


@pytest.fixture
def pair(device, tmp_path):
    plain = lively().eval()
    plain.save_pretrained(tmp_path / "model")
    return plain.to(device), overspill.load(tmp_path / "model", device=device)


def prompts(count, longest=30):
    rng = random.Random(0)
    return [rng.choices(range(3, 200), k=rng.randint(1, longest)) for _ in range(count)]


def scheduler_of(model, **limits):
    scheduler = Scheduler(model, TOKENIZER)
    scheduler.runner.limits = scheduler.runner.limits._replace(**limits)
    return scheduler


def run(scheduler, requests):
    for request in requests:
        scheduler.add(request)
    while scheduler.is_busy:
        scheduler.step()
    return [request.tokens for request in requests]


def alone(model, prompt, most, **settings):
    tokens = torch.tensor([prompt], device=model.device)
    written = model.generate(
        tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=most, **settings
    )
    return written[0, len(prompt) :].tolist()


@pytest.mark.parametrize(
    "limits", [{}, {"sequences": 3, "pass_tokens": 20}, {"cached_tokens": 40, "pass_tokens": 1}]
)
def test_greedy_tokens_are_those_of_each_prompt_alone(pair, limits):
    plain, model = pair
    requests = [Request(prompt, 1 + index) for index, prompt in enumerate(prompts(8))]
    scheduler = scheduler_of(model, **limits)
    assert run(scheduler, requests) == [alone(plain, r.prompt, r.most_tokens) for r in requests]
    assert limits or scheduler.passes == 8


def test_a_request_joins_and_leaves_between_passes(pair):
    plain, model = pair
    first, second, third = (Request(prompt, 6) for prompt in prompts(3))
    scheduler = scheduler_of(model, sequences=2)
    scheduler.add(first)
    scheduler.step()
    scheduler.add(second)
    scheduler.add(third)
    assert scheduler.step() == [first, second]
    scheduler.stop(third)
    scheduler.stop(first)
    run(scheduler, [])
    assert (len(first.tokens), third.tokens) == (2, [])
    assert second.tokens == alone(plain, second.prompt, 6)


@pytest.mark.parametrize(("is_open_ended", "together"), [(False, 1), (True, 3)])
def test_a_reply_with_no_limit_of_its_own_does_not_take_the_whole_cache(
    pair, is_open_ended, together
):
    scheduler = scheduler_of(pair[1], cached_tokens=2000)
    for prompt in prompts(4):
        scheduler.add(Request(prompt, 1500, is_open_ended=is_open_ended))
    assert len(scheduler.step()) == together


def test_the_models_own_settings_are_followed(pair):
    plain, model = pair
    usual = [alone(plain, prompt, 8) for prompt in prompts(3, 6)]
    own = plain.generation_config
    for settings in [
        {"repetition_penalty": 0.5},
        {"eos_token_id": [0, usual[0][2]]},
        {"eos_token_id": usual[0][1], "min_new_tokens": 4},
        {"bad_words_ids": [usual[1][2:4]], "repetition_penalty": 1.5},
        {"begin_suppress_tokens": [usual[2][0]], "forced_eos_token_id": 0},
        {"stop_strings": [max(map(TOKENIZER.decode, usual[0][:6]), key=str.isascii)]},
    ]:
        plain.generation_config = model.generation_config = copy.deepcopy(own)
        plain.generation_config.update(**settings)
        sampling = Sampling.of_model(model.generation_config)
        tokens = run(scheduler_of(model), [Request(each, 8, sampling) for each in prompts(3, 6)])
        assert tokens == [alone(plain, each, 8, tokenizer=TOKENIZER) for each in prompts(3, 6)]
        assert tokens != usual, settings


def test_a_seed_gives_the_same_tokens_in_any_batch(pair):
    _, model = pair
    kinds = [Sampling(1.0), Sampling(0.7, top_p=0.8), Sampling(), Sampling(2.0, 5, min_p=0.1)]

    def requests(seed):
        settings = (dataclasses.replace(kind, seed=seed) for kind in kinds)
        return [Request(p, 6, each) for p, each in zip(prompts(4), settings, strict=True)]

    together = run(scheduler_of(model), requests("1"))
    assert run(scheduler_of(model, sequences=1), requests("1")[::-1]) == together[::-1]
    other = run(scheduler_of(model), requests("2"))
    assert [a == b for a, b in zip(together, other, strict=True)] == [False, False, True, False]


def test_filters_keep_what_those_of_transformers_do(device):
    settings = [
        Sampling(temperature, top_k, top_p, min_p)
        for temperature in (0.5, 1.3)
        for top_k in (0, 1, 20, 1000)
        for top_p in (0.0, 0.6, 1.0)
        for min_p in (0.0, 0.2)
    ]
    logits = 2 * torch.randn(len(settings), 100, device=device)
    together = _narrowed(logits.clone(), settings)
    for row, each, batched in zip(logits.split(1), settings, together, strict=True):
        warpers = [hf.TemperatureLogitsWarper(each.temperature)]
        warpers += [hf.TopKLogitsWarper(each.top_k or 100), hf.TopPLogitsWarper(each.top_p)]
        expected = hf.LogitsProcessorList([*warpers, hf.MinPLogitsWarper(each.min_p)])(None, row)
        for scores in (batched[None], _narrowed(row.clone(), [each])):
            torch.testing.assert_close(scores.softmax(-1), expected.softmax(-1))


@pytest.mark.parametrize("own", [{}, {"suppress_tokens": [5]}])
def test_tokens_are_drawn_as_often_as_their_probabilities_say(device, own):
    model, count = lively(), 300 if own else 20_000
    model.generation_config.update(**own)
    logits = torch.tensor([1.0, 0.5, -1.0, 2.0, -3.0, -torch.inf], device=device)
    requests = [Request([1], 1, Sampling(2.0, seed=str(n // 10))) for n in range(count)]
    for number, request in enumerate(requests):
        request.tokens += [1] * (number % 10)
    tokens = Sampler(model).choose(logits.expand(count, -1), requests)
    shares, expected = tokens.bincount(minlength=6) / count, (logits / 2).softmax(0)
    assert ((shares - expected).abs() <= 4 * (expected * (1 - expected) / count).sqrt()).all()


def test_biases_and_penalties_change_only_their_own_row(device):
    settings = [
        Sampling(),
        Sampling(logit_bias={3: 3.1}),
        Sampling(presence_penalty=0.6),
        Sampling(frequency_penalty=0.6),
        Sampling(repetition_penalty=10),
        Sampling(1e-40),
    ]
    requests = [Request([2], 9, each) for each in settings]
    for request in requests:
        request.tokens += [0, 0, 1]
    logits = torch.tensor([[3.0, 2.9, 2.0, 0.5]] * 6, device=device)
    assert Sampler(lively()).choose(logits, requests).tolist() == [0, 3, 0, 1, 3, 0]


def test_scores_are_the_models_log_probabilities(pair):
    plain, model = pair
    wants = [(3, 2, True), (0, 0, True), (2, 5, False), (2, None, False), (1, 1, True)]
    requests = [
        Request(prompt, most, Sampling(0.5, top_k=3), alternatives, scores_prompt)
        for prompt, (most, alternatives, scores_prompt) in zip(
            [*prompts(4), [7]], wants, strict=True
        )
    ]
    run(scheduler_of(model, logit_rows=7), requests)
    assert requests.pop(3).scores == []
    for request in requests:
        tokens = request.prompt + request.tokens
        with torch.no_grad():
            logprobs = plain(torch.tensor([tokens], device=plain.device)).logits[0].log_softmax(-1)
        positions = range(0 if request.scores_prompt else len(request.prompt) - 1, len(tokens) - 1)
        for at, score in zip(positions, request.prompt_scores + request.scores, strict=True):
            values, likeliest = logprobs[at].topk(request.alternatives)
            assert score.logprob == pytest.approx(logprobs[at, tokens[at + 1]].item(), abs=1e-4)
            assert [token for token, _ in score.likeliest] == likeliest.tolist()
            assert [each for _, each in score.likeliest] == pytest.approx(values.tolist(), abs=1e-4)


def test_a_failure_harms_no_other_request(pair):
    plain, model = pair
    good = [Request(prompt, 4) for prompt in prompts(3)]
    bad = [Request([5, 10**6], 4), Request([201], 4), Request([201], 4, Sampling(1.0, top_p=0.5))]
    scheduler = scheduler_of(model)
    advance = scheduler.runner.advance

    def spoiled(steps):
        logits = advance(steps).last.clone()
        logits[[step.tokens == [201] for step in steps], 9] = torch.nan
        return Logits(logits, {})

    scheduler.runner.advance = spoiled
    run(scheduler, [good[0], *bad, *good[1:]])
    assert [each.tokens for each in good] == [alone(plain, each.prompt, 4) for each in good]
    assert [type(each.error) for each in bad] == [ValueError, NotFiniteError, NotFiniteError]


@needs_gpu
def test_sampling_256_requests_waits_for_the_gpu_once():
    scheduler = Scheduler(lively().cuda())
    kinds = [Sampling(), Sampling(0.7, 20, 0.9, 0.01, 1.1, 0.1, 0.1, {4: 1.0}), Sampling(1, 0, 0.9)]
    requests = [Request([1, 2], 9, kinds[n % 3], alternatives=n % 4) for n in range(256)]
    logits = torch.randn(257, 151_936, device="cuda", dtype=torch.bfloat16)
    with warnings.catch_warnings(record=True) as waits:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            rows = scheduler._next_tokens(logits, list(range(256)), requests)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(each.message) for each in waits) == 1
    on_cpu = scheduler._next_tokens(logits[:6].cpu(), list(range(6)), requests[:6])
    assert [row[0] for row in rows[:6]] == [row[0] for row in on_cpu]
