"""`generate` goes on while the GPU ends a split pass, and nothing but its speed shows that."""

import functools
import gc
import inspect
import types

import peft
import pytest
import torch
import transformers as hf

import overspill
from conftest import needs_gpu
from overspill._decoding import late_stop
from overspill._decoding.split import SplitPasses
from overspill._torch.override import override
from support import llama
from test_split import MIB, MODELS, saved

stops_late = pytest.mark.skipif(
    not hasattr(hf.generation.utils, "StopCheck"), reason="this transformers cannot undo a step"
)


class Notebook:
    """Stands for a handle, a streamer and a model, and notes their calls in order."""

    def __init__(self, failing_pass=None):
        self.calls, self._failing_pass = [], failing_pass

    def begin_split(self, _):
        self.calls.append("begin")

    def resume_split(self, _):
        return False

    def is_finishing_split(self):
        return False

    def leave_split(self):
        self.calls.append("leave")

    def end_split(self):
        self.calls.append("end")
        if self.calls.count("begin") == self._failing_pass:
            raise overspill.Error("it gave up")

    def put(self, _):
        self.calls.append("put")

    def generate(self, streams):
        passes = SplitPasses(torch.nn.Module(), [], self, torch.device("cpu"))

        @torch.no_grad()
        def stock(streamer):
            for _ in range(2):
                token = passes(torch.clone, torch.ones(1, 1))
                if streamer is not None:
                    streamer.put(token)

        passes._overlap.generate(stock, streamer=self if streams else None)
        with torch.no_grad():
            passes(torch.clone, torch.ones(1, 1))


def test_generate_goes_on_during_a_pass_but_gives_no_token_of_one_that_failed():
    (notebook := Notebook()).generate(streams=True)
    assert notebook.calls == [*2 * ["begin", "leave", "end", "put"], "begin", "end"]
    for streams, failing_pass in (True, 1), (False, 1), (False, 2):
        with pytest.raises(overspill.Error, match="gave up"):
            (notebook := Notebook(failing_pass)).generate(streams)
        assert "put" not in notebook.calls and notebook.calls.count("begin") == failing_pass


def test_generate_stays_an_ordinary_method_of_the_model():
    model, notebook = llama(), Notebook()
    signature, unwrapped = inspect.signature(model.generate), model.generate.__wrapped__
    passes = SplitPasses(model, [], notebook, torch.device("cpu"))
    model.forward = functools.partial(passes, model.forward)
    assert (inspect.signature(model.generate), model.generate.__wrapped__) == (signature, unwrapped)
    generate = model.generate
    del model
    gc.collect()
    generate(torch.ones(1, 1, dtype=torch.long), min_new_tokens=2, max_new_tokens=2)
    assert notebook.calls == 2 * ["begin", "leave", "end"]


def test_a_generate_that_cannot_check_its_streamer_leaves_no_pass_even_within_another():
    model, notebook = llama(), Notebook()
    passes = SplitPasses(model, [], notebook, torch.device("cpu"))
    model.forward = functools.partial(passes, model.forward)

    def guide(ids, scores):
        model.generate(ids, None, None, max_new_tokens=1)
        return scores

    model.generate(torch.ones(1, 1, dtype=torch.long), max_new_tokens=1, logits_processor=[guide])
    assert notebook.calls == ["begin", "leave", "end", "begin", "end"]


class Busy(Notebook):
    """Its GPU is always behind."""

    pool = types.SimpleNamespace(device=torch.device("cpu"))

    def begin_split(self, stream):
        super().begin_split(stream)
        return True

    def resume_split(self, _):
        self.calls.append("resume")
        return True

    def is_finishing_split(self):
        return True

    def passes(self):
        return self.calls.count("leave")


@pytest.fixture
def busy(monkeypatch):
    """Gives a model on the CPU such a GPU."""
    marker = types.SimpleNamespace(is_passed=lambda: False, wait=lambda: None)
    monkeypatch.setattr(late_stop, "Marker", lambda _: marker)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda _: torch.get_rng_state())
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, _: torch.set_rng_state(state))

    def attach(model):
        override(model, "forward", SplitPasses(model, [], gpu := Busy(), torch.device("cpu")))
        return gpu

    return attach


class Witness:
    """A streamer, a logits processor and a stopping criterion, which end each text at `ends`."""

    __module__ = "transformers"  # Only known streamers are called late.

    def __init__(self, ends, lag=0):
        self.seen, self._ends, self._lag = [], ends, lag

    def put(self, tokens):
        self.seen.append(("put", tokens.tolist()))

    def end(self):
        self.seen.append(("end",))

    def process(self, ids, scores):
        self.seen.append(("process", ids.shape[1]))
        if self._lag:
            torch.cuda._sleep(self._lag)
        return scores

    def stops(self, ids, _):
        self.seen.append(("stops", ids.shape[1]))
        done = ids.new_zeros(len(ids), dtype=torch.bool)
        for row, end in enumerate(self._ends):
            done[row].fill_(ids.shape[1] >= end)
        return done


def everything_from(model, ends, padding=0, lag=0, count=14, **options):
    """All that a caller can learn of a call of `generate`."""
    torch.manual_seed(0)
    prompts = torch.arange(3, 3 + 3 * len(ends), device=model.device).view(-1, 3)
    mask = torch.ones_like(prompts)
    mask[-1, :padding] = 0
    witness = Witness(ends, lag)
    result = model.generate(
        input_ids=prompts,
        attention_mask=mask,
        max_new_tokens=count,
        streamer=witness,
        logits_processor=[witness.process],
        stopping_criteria=[witness.stops],
        eos_token_id=model.config.vocab_size,
        pad_token_id=0,
        use_cache=True,
        **options,
    )
    values = [torch.rand(4, device=model.device)]
    if isinstance(result, torch.Tensor):
        return witness.seen, [*values, result]
    cache = options.get("past_key_values") or result.get("past_key_values") or result.get("cache")
    values += result.sequences, *result.logits, *result.scores
    return witness.seen, values + [x for each in cache.layers for x in (each.keys, each.values)]


WHOLE = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}


def assert_same(actual, expected):
    assert actual[0] == expected[0]
    torch.testing.assert_close(actual[1], expected[1], atol=0, rtol=0)


@stops_late
@pytest.mark.parametrize("options", [{}, WHOLE, WHOLE | {"do_sample": True}])
@pytest.mark.parametrize(("ends", "padding"), [([4], 0), ([9], 0), ([6, 9], 0), ([9, 6], 1)])
def test_a_pass_after_the_end_leaves_no_trace(ends, padding, options, busy):
    model = llama().eval()
    expected = everything_from(model, ends, padding, **options)
    gpu = busy(model)
    assert_same(everything_from(model, ends, padding, **options), expected)
    assert gpu.passes() == max(ends) - 3 + (max(ends) > 4)
    assert gpu.calls.count("begin") == gpu.calls.count("end") == 1


@stops_late
def test_nor_does_it_in_the_callers_cache_or_in_dropouts_random_state(busy):
    model = llama().train()
    for layer in model.model.layers:
        layer.self_attn.attention_dropout = 0.5
    caches = hf.DynamicCache(), hf.DynamicCache()
    expected = everything_from(model, [8], past_key_values=caches[0])
    gpu = busy(model)
    assert_same(everything_from(model, [8], past_key_values=caches[1]), expected)
    assert gpu.passes() == 6
    assert torch.equal(caches[0].layers[-1].keys, caches[1].layers[-1].keys)


def tiny(kind, **sizes):
    common = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = hf.AutoConfig.for_model(kind, **common, pad_token_id=0, **sizes)
    return hf.AutoModelForCausalLM.from_config(config).eval()


def with_a_prefix():
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    return peft.get_peft_model(tiny("llama", intermediate_size=32), config).eval()


def with_two_contexts():
    factors = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
    sizes = {"original_max_position_embeddings": 8, "max_position_embeddings": 32}
    return tiny("phi3", intermediate_size=32, rope_parameters=factors, **sizes)


@pytest.mark.parametrize("end", [7, 9, 12])
@pytest.mark.parametrize("make", [with_a_prefix, with_two_contexts])
def test_the_cache_that_is_put_back_is_the_one_that_the_model_made(make, end, busy):
    model = make()
    expected = everything_from(model, [end], **WHOLE)
    busy(model.get_base_model() if make is with_a_prefix else model)
    assert_same(everything_from(model, [end], **WHOLE), expected)


def test_a_model_with_no_attention_runs_ahead_too(busy):
    expected = everything_from(model := tiny("mamba"), [8])
    busy(model)
    assert_same(everything_from(model, [8]), expected)


def test_a_streamer_that_raises_leaves_the_cache_as_it_would_be(busy):
    def decode(_):
        seen.append(None)
        if len(seen) == 5:
            raise InterruptedError
        return ""

    model, lengths = llama().eval(), []
    for _ in range(2):
        seen, cache, prompt = [], hf.DynamicCache(), torch.ones(1, 3, dtype=torch.long)
        options = {"use_cache": True, "min_new_tokens": 9, "max_new_tokens": 9}
        with pytest.raises(InterruptedError):
            streamer = hf.TextIteratorStreamer(types.SimpleNamespace(decode=decode))
            model.generate(prompt, past_key_values=cache, streamer=streamer, **options)
        lengths.append(cache.get_seq_length())
        busy(model)
    assert lengths == [6, 6]


def test_a_streamer_of_the_callers_own_can_steer_the_next_token(busy):
    class Steerer(Witness):
        def put(self, tokens):
            super().put(tokens)
            model.model.norm.variance_epsilon = 1e3 if len(self.seen) % 2 else 1e-6

    model = llama().eval()
    options = WHOLE | {"use_cache": True, "min_new_tokens": 6, "max_new_tokens": 6}
    prompt, results = torch.ones(1, 3, dtype=torch.long), []
    for _ in range(2):
        results.append(model.generate(prompt, streamer=Steerer([]), **options).logits)
        busy(model)
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_a_hook_that_is_added_meanwhile_sees_no_extra_pass(busy):
    def watch(ids, scores):
        if ids.shape[1] == 6:
            model.model.norm.register_forward_hook(lambda *_: calls.append(None))
        return scores

    busy(model := llama().eval())
    options = {"use_cache": True, "min_new_tokens": 9, "max_new_tokens": 9}
    calls, stops, prompt = [], [Witness([9]).stops], torch.ones(1, 3, dtype=torch.long)
    model.generate(prompt, logits_processor=[watch], stopping_criteria=stops, **options)
    assert len(calls) == 2


@stops_late
def test_a_token_is_streamed_though_the_pass_after_it_raises(busy):
    def resume_split(_):
        if gpu.passes() == 3:
            raise MemoryError
        return True

    gpu = busy(model := llama().eval())
    gpu.resume_split, witness = resume_split, Witness([])
    with pytest.raises(MemoryError):
        options = {"use_cache": True, "min_new_tokens": 9, "max_new_tokens": 9}
        model.generate(torch.ones(1, 1, dtype=torch.long), streamer=witness, **options)
    assert len(witness.seen) == 1 + 3


def test_a_text_may_end_at_the_last_position_though_its_prompt_was_not_tokens(busy):
    model, prompt = tiny("gpt2", n_positions=16), torch.randn(1, 12, 32)
    options = {"stopping_criteria": [Witness([5]).stops], "min_new_tokens": 9, "max_new_tokens": 9}
    expected = model.generate(inputs_embeds=prompt, **options)
    busy(model)
    assert torch.equal(model.generate(inputs_embeds=prompt, **options), expected)


def hook(name):
    return lambda model: model.get_submodule(name).register_forward_hook(lambda *_: None)


def patch(model):
    stock = model.model.norm.forward
    model.model.norm.forward = lambda x: stock(x)


def shorten(model):
    model.config.max_position_embeddings = 7


def slide(model):
    model.config.sliding_window = 4


@pytest.mark.parametrize("change", [hook(""), hook("model.layers.0.mlp"), patch, shorten, slide])
def test_none_is_made_if_it_could_be_noticed(change, busy):
    change(model := llama().eval())
    expected = everything_from(model, [8], **WHOLE)
    gpu = busy(model)
    assert_same(everything_from(model, [8], **WHOLE), expected)
    assert gpu.passes() == 5


def test_none_is_made_after_the_last_token_that_was_asked_for(busy):
    model = llama().eval()
    expected = everything_from(model, [99], count=5)
    gpu = busy(model)
    assert_same(everything_from(model, [99], count=5), expected)
    assert gpu.passes() == 5


@stops_late
def test_the_token_of_a_pass_that_failed_is_not_streamed_late_either(busy):
    gpu = busy(model := llama().eval())
    gpu.is_finishing_split = lambda: gpu.passes() < 3

    def end_split():
        if gpu.passes() >= 3:
            raise overspill.Error("it gave up")

    gpu.end_split, witness = end_split, Witness([])
    with pytest.raises(overspill.Error, match="gave up"):
        model.generate(
            torch.ones(1, 1, dtype=torch.long), max_new_tokens=9, streamer=witness, use_cache=True
        )
    assert len(witness.seen) == 2  # The prompt and the first token.


@needs_gpu
@stops_late
@pytest.mark.parametrize("options", [{}, WHOLE | {"do_sample": True}])
@pytest.mark.parametrize("kind", MODELS)
def test_running_ahead_of_a_real_gpu_changes_no_bit(kind, options, tmp_path, monkeypatch):
    saved(tmp_path, kind)
    model = overspill.load(tmp_path, gpu=40 * MIB, ram=256 * MIB)
    run = functools.partial(everything_from, model, count=99, **options)
    finish, undone = late_stop.LateStop.finish, []
    monkeypatch.setattr(
        late_stop.LateStop, "finish", lambda s: undone.append(finish(s)) or undone[-1]
    )
    for ends, padding in ([80], 0), ([9, 12], 1):
        monkeypatch.setattr(late_stop.Marker, "is_passed", lambda _: True)
        expected = run(ends, padding)
        monkeypatch.setattr(late_stop.Marker, "is_passed", lambda _: False)
        assert_same(run(ends, padding, lag=20_000_000), expected)
    assert undone[:2] == [0, 1]
