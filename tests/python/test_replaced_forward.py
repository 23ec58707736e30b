"""Kernel libraries replace, wrap and remove `forward`, and hand weights to kernels by address."""

import copy
import ctypes
import types
import weakref

import peft
import pytest
import torch
import transformers

import overspill
from conftest import needs_gpu
from support import assert_identical_weights, assert_trains_alike, language_loss, llama, pair, train


class _OnTheCard:
    def __init__(self, address, count):
        self.__cuda_array_interface__ = {"data": (address, False), "version": 2}
        self.__cuda_array_interface__ |= {"shape": (count,), "typestr": "<f4"}


def read_by_address(weight):
    """As a kernel does, which fails on memory that is not where the tensor claims to be."""
    address, count = weight.data_ptr(), weight.numel()
    if weight.is_cpu:
        memory = (ctypes.c_float * count).from_address(address)
        return torch.frombuffer(memory, dtype=torch.float32).clone().view(weight.shape)
    driver, kind = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    driver.cuPointerGetAttribute(ctypes.byref(kind), 2, ctypes.c_uint64(address))
    assert kind.value == 2, "this address is not on the card"
    return torch.as_tensor(_OnTheCard(address, count), device="cuda").clone().view(weight.shape)


class RawProduct(torch.autograd.Function):
    """`x * weight` for a vector, and `x @ weight.T` for a matrix."""

    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        values = read_by_address(weight.contiguous())
        return x * values if weight.dim() == 1 else x @ values.T

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        values = read_by_address(weight)
        if weight.dim() == 1:
            return gradient * values, (gradient * x).flatten(0, -2).sum(0)
        return gradient @ values, gradient.flatten(0, -2).T @ x.flatten(0, -2)


def raw_norm(norm, x):
    # Another epsilon than the model's, so that the results show whether this ran.
    return RawProduct.apply(x * (x.square().mean(-1, keepdim=True) + 0.01).rsqrt(), norm.weight)


def raw_mlp(mlp, x):
    """It takes its children's weights, and never calls them."""
    up = RawProduct.apply(x, mlp.up_proj.weight.view(-1, x.shape[-1]))
    gate = RawProduct.apply(x, mlp.gate_proj.weight)
    return RawProduct.apply(gate.tanh() * up, mlp.down_proj.weight)


def raw_model(model, input_ids, labels, **_):
    hidden = model.model(input_ids=input_ids).last_hidden_state
    logits = RawProduct.apply(hidden, model.lm_head.weight)
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
    return transformers.modeling_outputs.CausalLMOutput(loss=loss)


KERNELS = {"LlamaRMSNorm": raw_norm, "LlamaMLP": raw_mlp, "LlamaForCausalLM": raw_model}


def replace_forwards(model, kernels=KERNELS):
    for module in model.modules():
        if kernel := kernels.get(type(module).__name__):
            module.forward = types.MethodType(kernel, module)


def remove_forwards(model):
    for module in model.modules():
        vars(module).pop("forward", None)


def wrap_forwards(model):
    for module in model.modules():
        module.forward = lambda *a, inner=module.forward, **k: inner(*a, **k)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_replacing_wrapping_and_removing_between_steps(tight, checkpointing):
    changes = [replace_forwards, wrap_forwards, remove_forwards, replace_forwards]

    def loss(model, step):
        changes[step // 100](model)
        return language_loss(model, step)

    models = pair(llama(layers=3), tight)
    for model in models if checkpointing else ():
        model.gradient_checkpointing_enable()
    assert_trains_alike(*models, loss=loss)


def test_a_replacement_from_before_offloading_is_kept_by_the_model_and_its_copies(tight):
    replace_forwards(model := llama(layers=2))
    plain, offloaded = pair(model, tight)
    assert_trains_alike(plain, offloaded)
    torch.testing.assert_close(language_loss(copy.deepcopy(offloaded), 0), language_loss(plain, 0))


def test_a_shallow_copy_runs_its_own_parts_and_its_own_forward(tight):
    head, losses = torch.nn.Linear(64, 384).to(tight["device"]), []
    for model in pair(llama(layers=1), tight):
        twin = copy.copy(model)
        twin._modules = model._modules | {"lm_head": head}
        losses.append([language_loss(twin, 0), language_loss(model, 0)])
        twin.forward = types.MethodType(raw_model, twin)
        losses[-1].append(language_loss(twin, 0))
    torch.testing.assert_close(*losses)


def test_a_replacement_that_is_called_directly(tight):
    models = pair(llama(layers=3), tight)
    x = torch.randn(2, 3, 64, device=tight["device"])
    for model in models:
        replace_forwards(model)
    with torch.no_grad():
        torch.testing.assert_close(*(model.model.layers[2].mlp.forward(x) for model in models))


def test_a_replaced_forward_has_its_weights_as_ordinary_tensors(tight):
    """Native code reaches them with no call that could be intercepted."""
    model = overspill.offload(llama(layers=2), **tight)
    norm = model.model.norm
    norm.forward = lambda x: x * torch.from_dlpack(torch.to_dlpack(norm.weight.data))
    assert language_loss(model, 0).isfinite()


def test_under_peft_a_replaced_model_still_offloads_its_activations(tight):
    model = overspill.offload(llama(layers=2), **tight, offload_activations=True)
    model.gradient_checkpointing_enable()
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")).train()
    remove_forwards(model)
    tokens = torch.ones(8, 64, dtype=torch.long, device=tight["device"])
    for _ in range(2):
        adapted(input_ids=tokens, labels=tokens).loss.backward()
    assert sum(overspill.report(model).placement_bytes["activations"].values()) > 0


def test_a_module_that_compiles_itself():
    plain, offloaded = pair(llama(layers=1), {"device": "cpu"})
    offloaded.model.layers[0].compile(backend="eager")
    assert_trains_alike(plain, offloaded, steps=range(2))


def test_a_weight_that_is_saved_outside_its_block_after_an_edit(tight):
    replace_forwards(model := llama(layers=1))
    models = pair(model, tight | {"offload_activations": True})
    with torch.no_grad():
        for model in models:
            model.lm_head.weight.mul_(2)
    assert_trains_alike(*models, steps=range(2))


@pytest.fixture
def hub_of_kernels(tmp_path, monkeypatch):
    """Has transformers choose kernels for a GPU, and get them from the function that it returns."""
    kernels = pytest.importorskip("kernels")
    llama().save_pretrained(tmp_path)
    if not transformers.AutoModel.from_pretrained(tmp_path).use_kernels:
        pytest.skip("this transformers uses no kernels by default")
    monkeypatch.setattr("kernels._internals.layer.layer._CACHED_LAYER", {})

    def serve(load):
        for kind in (kernels.LayerRepository, kernels.FuncRepository):
            monkeypatch.setattr(kind, "load", load)

    return serve


@needs_gpu
@pytest.mark.parametrize("budget", ["auto", "512KiB"])
def test_hub_kernels_that_each_train_and_eval_put_back(tmp_path, hub_of_kernels, budget):
    calls = []

    class Norm(torch.nn.Module):
        def forward(self, hidden_states):
            calls.append(None)
            return raw_norm(self, hidden_states)

    @hub_of_kernels
    def _(repository):
        if "RMSNorm" not in getattr(repository, "layer_name", ""):
            raise FileNotFoundError
        return Norm

    def loss(model, step):
        return language_loss(model.train(step != 100), step)

    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).cuda()
    model = overspill.load(tmp_path, gpu=budget)
    torch.testing.assert_close(language_loss(model, 0), language_loss(plain, 0))
    assert not calls
    assert_trains_alike(plain, model, train, loss=loss)
    assert calls


@needs_gpu
def test_with_no_network_only_kernels_that_were_asked_for_are_needed(tmp_path, hub_of_kernels):
    @hub_of_kernels
    def _(repository):
        raise ValueError("not verified") from ConnectionError("no network")

    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, use_kernels=False).cuda()
    with pytest.warns(UserWarning, match="no network"):
        model = overspill.load(tmp_path).train()
    assert_trains_alike(plain, model.eval().train())
    with pytest.raises(ValueError, match="not verified"):
        overspill.load(tmp_path, use_kernels=True)


def test_a_method_keeps_its_model_alive_and_no_longer(tight, tmp_path):
    (plain := llama().to(tight["device"])).save_pretrained(tmp_path / "base")
    tokens = torch.arange(6, device=tight["device"])[None]

    def load():
        return overspill.load(tmp_path / "base", **tight)

    load().save_pretrained(tmp_path / "copy")
    assert_identical_weights(type(plain).from_pretrained(tmp_path / "copy"), plain)
    peft.get_peft_model(load(), peft.LoraConfig()).save_pretrained(tmp_path / "adapter")
    assert len(peft.load_peft_weights(str(tmp_path / "adapter"))) == 24
    embed, forward = load().model.embed_tokens.forward, overspill.chunked_loss(load()).forward
    torch.testing.assert_close(embed(tokens), plain.model.embed_tokens(tokens))
    expected = plain(tokens, labels=tokens).loss
    torch.testing.assert_close(forward(tokens, labels=tokens).loss, expected)
    model = weakref.ref(forward.__self__)
    del forward
    assert model() is None
