import copy
import importlib

import peft
import pytest
import torch
import transformers as hf

import overspill
from overspill._models.loss.cross_entropy import summed_cross_entropy
from support import assert_trains_alike, llama, pair, seeded

SMALL = {"vocab_size": 384, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
GATED = SMALL | {"intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 16}


@pytest.fixture(autouse=True)
def five_rows_in_a_chunk(monkeypatch):
    module = importlib.import_module("overspill._models.loss.chunked_loss")
    monkeypatch.setattr(module, "CHUNK_LOGITS", {"cpu": 5 * 384, "cuda": 5 * 384})


def masked_loss(model, step, **extra):
    tokens = torch.randint(384, (2, 12), generator=seeded(step)).to(model.device)
    return model(input_ids=tokens, labels=tokens.masked_fill(tokens < 99, -100), **extra).loss


@pytest.mark.filterwarnings("error:This model has a loss of its own")
@pytest.mark.parametrize(
    "make",
    [
        llama,
        lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**SMALL)),
        lambda: hf.Gemma2ForCausalLM(hf.Gemma2Config(**GATED, final_logit_softcapping=0.5)),
        lambda: hf.GraniteForCausalLM(hf.GraniteConfig(**GATED, logits_scaling=0.25)),
        lambda: hf.PhiForCausalLM(hf.PhiConfig(**GATED)),
    ],
    ids=["tied", "dropout", "capped", "scaled", "with a bias"],
)
def test_it_trains_as_the_stock_loss_does(tight, make):
    plain, offloaded = pair(make(), tight)
    assert overspill.chunked_loss(offloaded) is offloaded
    assert_trains_alike(plain, offloaded, loss=masked_loss, steps=range(2))


def test_the_head_never_sees_all_rows_and_other_calls_are_unchanged(device):
    plain = llama().to(device)
    model = overspill.chunked_loss(overspill.chunked_loss(copy.deepcopy(plain)))
    tokens = torch.arange(24, device=device).view(2, 12)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.shape) or t, lambda t: t
    ):
        outputs = model(tokens, labels=tokens)
    assert outputs.logits is None
    assert (
        max(shape.numel() for shape in saved if shape[-1:] == (384,) and shape[0] != 64) <= 5 * 384
    )
    assert model(tokens).logits.equal(plain(tokens).logits)
    losses = [masked_loss(each, 0, num_items_in_batch=torch.tensor(50)) for each in (model, plain)]
    torch.testing.assert_close(*losses)


def test_with_lora_on_the_head(tight):
    models = []
    for base in pair(llama(tied=False), tight):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["q_proj", "lm_head"], task_type="CAUSAL_LM")
        models.append(peft.get_peft_model(base, config))
    assert_trains_alike(models[0], overspill.chunked_loss(models[1]), loss=masked_loss)


def test_a_loss_of_the_models_own_is_kept_with_a_warning(tight):
    plain, offloaded = pair(llama(), tight)
    for model in (plain, offloaded):
        model.loss_function = lambda logits, **_: logits.square().mean()
    with pytest.warns(UserWarning, match="no effect"):
        assert_trains_alike(plain, overspill.chunked_loss(offloaded), loss=masked_loss)


def test_a_model_without_a_head_is_refused():
    with pytest.raises(overspill.Error, match="not a LlamaModel"):
        overspill.chunked_loss(llama().model)


@pytest.mark.filterwarnings("ignore:This model has a loss of its own")
def test_logits_that_pass_through_an_autograd_function_are_refused():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(_, logits):
            return logits * 2

        @staticmethod
        def backward(_, gradient):
            return gradient * 2

    model = overspill.chunked_loss(llama())
    model.lm_head.register_forward_hook(lambda _, __, logits: Double.apply(logits))
    with pytest.raises(overspill.Error, match="cannot use chunked_loss"):
        masked_loss(model, 0).backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("columns", [1, 5, 256, 2049, 50_257])
def test_cross_entropy_and_its_gradients_are_those_of_float64(device, dtype, columns):
    values = torch.randn(7, columns, generator=seeded(0)).mul(8).to(device, dtype)
    values[2, 1::2] = -torch.inf
    values[3] += 200
    targets = torch.tensor([0, columns - 1, 0, columns // 2, -100, 0, -100], device=device)
    logits, exact = values.clone().requires_grad_(), values.double().requires_grad_()
    loss = summed_cross_entropy(logits, targets, -100)
    expected = torch.nn.functional.cross_entropy(exact, targets, reduction="sum")
    torch.testing.assert_close(loss, expected.float())
    for create_graph in (False, True):
        (ours,) = torch.autograd.grad(
            3 * loss, logits, retain_graph=True, create_graph=create_graph
        )
        (theirs,) = torch.autograd.grad(3 * expected, exact, retain_graph=True)
        torch.testing.assert_close(ours, theirs.to(dtype))
        assert ours.requires_grad == create_graph
