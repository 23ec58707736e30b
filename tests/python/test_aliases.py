"""Memory that other tensors share with a parameter stays shared, until they let go."""

import copy
import io
import mmap
import pickle

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors import torch as safetensors
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import overspill
from support import (
    adamw_for,
    assert_identical_weights,
    assert_same_weights,
    assert_trains_alike,
    language_loss,
    llama,
    mlp,
    pair,
    regression_loss,
    train,
    values_of,
)


def shared_in(model):
    return set(overspill.report(model).shared_bytes)


def run(model, steps=range(2), optimizer=None):
    return train(model, optimizer, regression_loss, steps)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_state_dict_from_before_follows_and_letting_go_changes_no_bit(tight, dtype):
    def steps(model, optimizer, count):
        for step in range(count):
            model(torch.ones(2, 160, dtype=dtype, device=tight["device"]) + step).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    model = mlp().to(tight["device"], dtype)
    unshared, kept = overspill.offload(copy.deepcopy(model), **tight), model.state_dict()
    overspill.offload(model, **tight)
    jobs = [(each, adamw_for(each, lr=1e-4)) for each in (model, unshared)]
    for job in jobs:
        steps(*job, 3)
    torch.testing.assert_close(kept, unshared.state_dict(), atol=0, rtol=0)
    assert shared_in(model) == kept.keys()
    assert "0.0.weight and 23 more" in str(overspill.report(model))
    assert overspill.report(model).placement_bytes["gradients"]["disk"] > 0

    view = kept["3.0.weight"][5]
    del kept
    for job in jobs:
        steps(*job, 3)
    assert shared_in(model) == {"3.0.weight"}
    assert_identical_weights(model, unshared)
    assert torch.equal(view, unshared[3][0].weight[5])


def test_parts_of_one_buffer_are_offloaded_once_it_is_dropped(tight):
    def job(model):
        flat = nn.utils.parameters_to_vector(model.parameters()).detach()
        nn.utils.vector_to_parameters(flat, model.parameters())
        for step in range(3):
            model.zero_grad()
            regression_loss(model, step).backward()
            flat -= nn.utils.parameters_to_vector(p.grad for p in model.parameters())
        del flat
        return run(model)

    plain, offloaded = pair(mlp(), tight)
    assert_trains_alike(plain, offloaded, run=job)
    assert not shared_in(offloaded)


def test_assigning_to_every_parameter_keeps_only_the_last_in_memory(tight):
    model = overspill.offload(mlp(), **tight)
    loss = regression_loss(model, 0)
    loss.backward()
    for parameter in model.parameters():
        parameter.data = parameter.data - parameter.grad
        assert len(shared_in(model)) == 1


@pytest.mark.parametrize("remake", [nn.Parameter, "weight_norm"])
def test_a_parameter_made_of_an_offloaded_ones_data_trains(tight, remake):
    def job(model):
        for layer, _ in model:
            if remake == "weight_norm":
                nn.utils.weight_norm(layer)
            else:
                layer.weight = remake(layer.weight.data)
        return run(model)

    models = pair(mlp(), tight)
    torch.testing.assert_close(*map(job, models))
    assert_same_weights(*models)


def test_much_shared_memory_is_warned_of_unless_it_is_let_go_before_the_first_pass(recwarn):
    for keeps in (False, True):
        model = nn.Linear(4096, 4097)
        kept = model.state_dict()
        overspill.offload(model, device="cpu")
        kept = kept if keeps else None
        model(torch.ones(4096)), model(torch.ones(4096))
        assert sum("outside the budgets" in str(each.message) for each in recwarn) == keeps


def test_a_model_from_transformers_shares_nothing(tmp_path):
    llama().save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    (loss := language_loss(model, 0)).backward()
    assert loss.grad_fn and not shared_in(overspill.offload(model, device="cpu"))


def test_a_shared_parameter_is_saved_and_resumed(tight, tmp_path):
    def job():
        model = mlp().to(tight["device"])
        return model.state_dict(), overspill.offload(model, **tight), adamw_for(model)

    (first_kept, first, optimizer), (kept, second, other) = job(), job()
    run(first, optimizer=optimizer)
    first_kept["2.0.bias"].fill_(0.5)
    overspill.save(tmp_path / "saved", first, optimizer)
    overspill.resume(tmp_path / "saved", second, other)
    run(first, optimizer=optimizer), run(second, optimizer=other)
    torch.testing.assert_close(kept, first_kept, atol=0, rtol=0)
    torch.save(first, pickled := io.BytesIO())
    assert_identical_weights(torch.load(io.BytesIO(pickled.getvalue()), weights_only=False), first)


def test_calling_only_parts_offloads_what_was_let_go(tight):
    model = mlp().to(tight["device"])
    plain, kept = copy.deepcopy(model), model.state_dict()
    overspill.offload(model, **tight)
    assert shared_in(model) == kept.keys()
    del kept
    torch.testing.assert_close(run(nn.Sequential(*model)), run(plain))
    assert not shared_in(model)


@pytest.mark.parametrize("step", [160, 100])
def test_columns_of_one_matrix_are_offloaded_unless_they_overlap(tight, step):
    def job(model):
        fused = torch.linspace(-0.1, 0.1, 160 * 480, device=tight["device"]).view(160, 480)
        for index in range(3):
            model[index][0].weight.data = fused[:, index * step :][:, :160]
        del fused
        return run(model)

    plain, offloaded = pair(mlp(), tight)
    assert_trains_alike(plain, offloaded, run=job)
    assert len(shared_in(offloaded)) == (0 if step == 160 else 3)


def unparametrize(layer):
    parametrize.remove_parametrizations(layer, "weight")


# Each with what undoes it.
REPARAMETRIZATIONS = {
    "weight_norm": (nn.utils.weight_norm, nn.utils.remove_weight_norm),
    "spectral_norm": (nn.utils.spectral_norm, nn.utils.remove_spectral_norm),
    "parametrized weight_norm": (parametrizations.weight_norm, unparametrize),
    "parametrized spectral_norm": (parametrizations.spectral_norm, unparametrize),
    "prune": (
        lambda layer: prune.l1_unstructured(layer, "weight", 0.3),
        lambda layer: prune.remove(layer, "weight"),
    ),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("name", REPARAMETRIZATIONS)
def test_reparametrized_weights(tight, name, when):
    add, remove = REPARAMETRIZATIONS[name]

    def job(place):
        torch.manual_seed(0)
        model = mlp(layers=6).to(tight["device"])
        for layer, _ in place(model) if when == "after" else model:
            add(layer)
        history = run(place(model) if when == "before" else model)
        for layer, _ in model:
            remove(layer)
        return history, run(model), values_of(model)

    def offloaded():
        return job(lambda model: overspill.offload(model, **tight))

    if (name, when) == ("parametrized weight_norm", "after"):
        with pytest.raises(overspill.Error, match="add parametrizations before offloading"):
            offloaded()
    else:
        torch.testing.assert_close(offloaded(), job(lambda model: model), atol=1e-5, rtol=1e-4)


def test_a_graph_from_before_offloading_keeps_its_weights(tight):
    plain = mlp(layers=6).insert(2, nn.LayerNorm(160)).to(tight["device"])
    model = copy.deepcopy(plain)
    losses = [regression_loss(each, 0) for each in (plain, model)]
    overspill.offload(model, **tight)
    assert "2.weight" in shared_in(model)
    sum(losses).backward()
    assert_trains_alike(plain, model, run=run)
    assert not shared_in(model)


def test_a_hook_from_before_offloading_gets_the_gradient_itself(tight):
    gradients = []
    for place in (lambda model: model, lambda model: overspill.offload(model, **tight)):
        torch.manual_seed(0)
        model, kept = mlp().to(tight["device"]), []
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(lambda p, kept=kept: kept.append(p.grad))
        regression_loss(place(model), 0).backward()
        torch._foreach_mul_(kept, 2)
        gradients.append([p.grad.clone() for p in model.parameters()])
    torch.testing.assert_close(*gradients)


@torch.inference_mode()
def test_a_model_that_is_made_and_changed_in_inference_mode(tight):
    losses = []
    for model in pair(mlp(), tight):
        model[1][0].weight.mul_(2)
        model[2][0].weight.data = assigned = model[2][0].weight * 2
        regression_loss(model, 0)
        assigned.mul_(2)
        losses.append(regression_loss(model, 0))
    torch.testing.assert_close(*losses, atol=0, rtol=0)


class Binary(nn.Linear):
    def forward(self, inputs):
        latent = self.weight.detach()
        self.weight.data = latent.sign() / 16
        outputs = super().forward(inputs)
        self.weight.data = latent
        return outputs


def test_a_layer_that_swaps_its_weight_while_it_runs(tight):
    model = nn.Sequential(*(Binary(160, 160) for _ in range(12)))
    assert_trains_alike(*pair(model, tight), run=run)


class Shrinking(nn.Linear):
    def forward(self, inputs):
        self.weight.data = self.weight.data.clamp_(-0.07, 0.07)
        self.weight.data = assigned = self.weight.data * 0.9
        assigned.mul_(1.2)
        self.weight.data.add_(0.001)
        return super().forward(inputs) + assigned[0]


def test_a_weight_follows_what_its_layer_assigns_to_it(tight):
    model = nn.Sequential(*(Shrinking(160, 160) for _ in range(12)))
    assert_trains_alike(*pair(model, tight), run=run)


@pytest.mark.parametrize("view", [lambda p: p.t(), lambda p: p.data[0], lambda p: p.detach().T])
def test_a_layer_cannot_assign_to_a_weight_while_it_keeps_a_view(tight, view):
    class Viewing(nn.Linear):
        def forward(self, inputs):
            kept = view(self.weight)
            self.weight.data = self.weight.data * 2
            return inputs @ kept

    plain, offloaded = pair(nn.Sequential(*(Viewing(160, 160) for _ in range(12))), tight)
    with pytest.raises(overspill.Error, match=r"0\.weight .* a view still refers"):
        regression_loss(offloaded, 0)
    assert_identical_weights(offloaded, plain)


def from_a_buffer(array):
    return torch.frombuffer(array, dtype=torch.float32).view(array.shape)


BORROWINGS = {
    "from_numpy": torch.from_numpy,
    "from_dlpack": torch.from_dlpack,
    "from a capsule": lambda array: torch.from_dlpack(array.__dlpack__()),
    "frombuffer": from_a_buffer,
    "from a memoryview": lambda array: from_a_buffer(memoryview(array)),
}


@pytest.mark.parametrize("assigns", [False, True])
@pytest.mark.parametrize("is_one_array", [False, True])
@pytest.mark.parametrize("how", BORROWINGS)
def test_weights_follow_the_arrays_that_they_were_made_of(tmp_path, how, is_one_array, assigns):
    def job(model, offload):
        model = offload(model) if assigns else model
        arrays = [layer[0].weight.detach().numpy().copy() for layer in model]
        arrays = np.stack(arrays) if is_one_array else arrays
        for index, layer in enumerate(model):
            layer[0].weight.data = BORROWINGS[how](arrays[index])
        run(model if assigns else offload(model))
        arrays[3][:] *= 2
        run(model)
        return arrays

    offloaded = copy.deepcopy(plain := mlp())
    expected = job(plain, lambda model: model)
    arrays = job(offloaded, lambda m: overspill.offload(m, device="cpu", ram="1MiB", disk=tmp_path))
    np.testing.assert_allclose(arrays, expected, atol=2e-6)
    assert len(shared_in(offloaded)) == 12
    del arrays
    assert_trains_alike(plain, offloaded, run=run)
    assert not shared_in(offloaded)


@pytest.mark.parametrize("lend", [lambda whole: whole, memoryview, np.frombuffer])
def test_weights_in_one_buffer_follow_it_until_it_is_dropped(tmp_path, lend):
    model, whole = mlp(), bytearray(12 * 640)
    lender = lend(whole)
    for index, (layer, _) in enumerate(model):
        part = {"dtype": torch.float32, "count": 160, "offset": 640 * index}
        layer.bias.data = torch.frombuffer(lender[:] if lender is not whole else whole, **part)
    del lender
    run(overspill.offload(model, device="cpu", ram="1MiB", disk=tmp_path))
    assert any(whole) and whole[-640:] == model[11][0].bias.detach().numpy().tobytes()
    del whole
    run(model)
    assert not shared_in(model)


@pytest.mark.parametrize("mode", ["r+", "c"])
def test_a_mapped_array_that_is_dropped_stays_only_if_it_writes_its_file(tmp_path, mode):
    model, file = mlp(), tmp_path / "bias.npy"
    np.save(file, np.zeros((2, 160), np.float32))
    model[3][0].bias.data = torch.from_numpy(np.load(file, mmap_mode=mode)[1])
    run(overspill.offload(model, device="cpu", ram="1MiB", disk=tmp_path))
    assert bool(shared_in(model)) == np.load(file).any() == (mode == "r+")


@pytest.mark.parametrize("flags", [mmap.MAP_SHARED, mmap.MAP_PRIVATE])
def test_so_does_a_raw_mapping(tmp_path, flags):
    model, file = mlp(), tmp_path / "bias"
    file.write_bytes(bytes(640))
    with file.open("r+b") as opened:
        mapping = mmap.mmap(opened.fileno(), 0, flags)
    (bias := model[3][0].bias).data = torch.frombuffer(mapping, dtype=torch.float32)
    del mapping
    run(overspill.offload(model, device="cpu", ram="1MiB", disk=tmp_path))
    follows = file.read_bytes() == bias.detach().clone().numpy().tobytes()
    assert bool(shared_in(model)) == follows == (flags == mmap.MAP_SHARED)


def test_memory_of_another_library_stays_shared_until_it_is_replaced(tmp_path):
    model, source = mlp(), torch.zeros(160)
    (bias := model[3][0].bias).data = torch.from_dlpack(source)
    run(overspill.offload(model, device="cpu", ram="1MiB", disk=tmp_path))
    assert source.any() and source.equal(bias) and shared_in(model) == {"3.0.bias"}
    bias.data = bias.data.clone()
    run(model)
    assert not shared_in(model)


def test_weights_from_safetensors_share_nothing(tmp_path):
    model = mlp()
    model.load_state_dict(safetensors.load(safetensors.save(model.state_dict())), assign=True)
    assert not shared_in(overspill.offload(model, device="cpu", ram="1MiB", disk=tmp_path))


def test_only_weights_that_were_shared_before_can_be_shared_with_processes(tmp_path):
    model = mlp()
    model[0].share_memory()
    run(overspill.offload(model, device="cpu", ram="1MiB", disk=tmp_path))
    assert shared_in(model) == {"0.0.weight", "0.0.bias"}
    assert model[0].share_memory()[0].weight.is_shared()
    with pytest.raises(overspill.Error, match=r"1\.0\.weight .* other processes"):
        model.share_memory()


def test_a_weight_that_is_a_shared_mapping_goes_on_writing_its_file(tmp_path):
    model, file = mlp(), str(tmp_path / "bias")
    model[3][0].bias.data = torch.from_file(file, shared=True, size=160)
    model[4][0].bias.data = torch.from_file(file, shared=False, size=160)
    run(overspill.offload(model, device="cpu", ram="1MiB", disk=tmp_path))
    assert shared_in(model) == {"3.0.bias"}
    assert model[3][0].bias.any() and torch.from_file(file, size=160).equal(model[3][0].bias)


def test_setting_one_tensor_to_another(tight):
    first, _, second, *_ = overspill.offload(mlp(), **tight).parameters()
    assert first.is_set_to(first.data)
    assert not (first.is_set_to(second) or first.is_set_to(first.data.T))
    with pytest.raises(overspill.Error, match=r"0\.0\.weight is offloaded"):
        torch.empty(0, device=first.device).set_(first.data)


def test_an_ordinary_tensor_that_is_given_a_weights_data_shares_it(tight):
    def job(model):
        other, row = (
            nn.Parameter(torch.empty(0, device=tight["device"])),
            torch.empty(0).to(tight["device"]),
        )
        other.data, row.data = model[5][0].weight, model[5][0].weight.data[3]
        run(model)
        other.square().sum().backward()
        torch.optim.SGD([other], lr=0.1).step()
        run(model)
        return other.detach().clone(), row.clone(), values_of(model)

    plain, offloaded = pair(mlp(), tight)
    torch.testing.assert_close(job(offloaded), job(plain))
    run(offloaded)
    assert not shared_in(offloaded)


def test_swap_tensors_is_refused_only_for_what_is_offloaded(tight):
    weight = overspill.offload(mlp(), **tight)[0][0].weight
    first, second = torch.zeros_like(weight), torch.ones_like(weight)
    for operands in (weight, first), (first, weight.data):
        with pytest.raises(overspill.Error, match=r"0\.0\.weight .* swap_tensors"):
            torch.utils.swap_tensors(*operands)
    torch.utils.swap_tensors(first, second)
    assert first.all() and not second.any()


def test_copies_share_memory_as_in_pytorch(tight):
    def job(model):
        weight = model[5][0].weight
        shallow = copy.copy(weight), copy.copy(weight.data)
        deep = copy.deepcopy([weight.data, weight.data, weight.data[3]])
        deep[0].zero_()
        run(model)
        return [each.detach().clone() for each in (*shallow, *deep)]

    torch.testing.assert_close(*map(job, pair(mlp(), tight)))


@pytest.mark.parametrize("ram", ["1MiB", "64MiB"])
def test_torch_save_writes_tied_weights_once(tight, ram):
    def saved(model):
        state = model.state_dict()
        torch.save((state, state["lm_head.weight"][5], model.lm_head.weight), file := io.BytesIO())
        state, row, _ = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
        row.zero_()
        return state, file.tell()

    plain, model = pair(llama(), tight | {"ram": ram})
    (expected, size), (state, own_size) = saved(plain.cpu()), saved(model)
    torch.testing.assert_close(state, expected, atol=0, rtol=0)
    assert not state["model.embed_tokens.weight"][5].any() and own_size == size


def test_a_weight_that_changes_is_pickled_anew(tight):
    weight = overspill.offload(mlp(), **tight)[5][0].weight.data
    earlier = weight.__reduce_ex__(2)
    weight.fill_(3)
    assert earlier and pickle.loads(pickle.dumps(weight)).eq(3).all()


def test_saving_adapters_leaves_nothing_shared(tight, tmp_path):
    config = peft.LoraConfig(r=64, target_modules="all-linear")
    model = peft.get_peft_model(overspill.offload(llama(), **tight | {"ram": "2MiB"}), config)
    language_loss(model, 0)
    model.save_pretrained(tmp_path / "adapter")
    assert all(type(p) is not nn.Parameter for p in model.parameters())
    assert not shared_in(model)


def test_the_report_names_whatever_is_shared_until_it_is_let_go(tight):
    model = mlp().to(tight["device"])
    model[5][0].bias = nn.Parameter(model[4][0].bias.data)
    overspill.offload(model, **tight)
    run(model, optimizer=(optimizer := adamw_for(model)))
    weight = model[0][0].weight
    optimizer.state[weight]["exp_avg"] = moment = torch.zeros_like(weight)
    run(model, optimizer=optimizer)
    weight.grad = gradient = torch.zeros_like(weight)
    storage = model[7][0].weight.data.untyped_storage()
    regression_loss(model, 0).backward()
    names = {"0.0.weight.exp_avg", "0.0.weight.grad", "4.0.bias", "5.0.bias"}
    assert shared_in(model) - {"7.0.weight"} == names
    assert moment.any() and gradient.any() and storage.nbytes() == weight.nbytes
    del moment, gradient, storage
    regression_loss(model, 0)
    assert shared_in(model) == {"4.0.bias", "5.0.bias"}
