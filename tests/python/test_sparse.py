"""Decoding from a pack."""

import contextlib
import functools
import shutil
import warnings
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import transformers as hf
from torch.nn import functional
from torch.nn.modules import module as every_module

import overspill
from cli_support import overspill as command
from cli_support import result_of
from conftest import needs_gpu
from overspill._decoding.neurons import SparseLayer
from overspill._files.pack import read_pack
from overspill._pool import Handle
from pack_support import KINDS, pack_of, predictor_of, relu_model
from replay_support import imitate_graphs, without_replay
from support import DoubledProducts, assert_same_tangents, llama, save_with_tokenizer

SIZES = {"width": 64, "neurons": 512, "layers": 4}
STORED = Path(__file__).parent / "packs"

runs_whole = pytest.mark.filterwarnings("ignore:.* cannot use the pack")


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    made = {}

    def folder_for(kind):
        if kind not in made:
            made[kind] = tmp_path_factory.mktemp("packed")
            torch.manual_seed(0)
            model = relu_model(kind, **SIZES)
            for name, parameter in model.named_parameters():
                if name.endswith(("fc2.bias", "proj.bias")):
                    torch.nn.init.normal_(parameter, std=0.1)
            pack_of(model, made[kind])
        return made[kind]

    return folder_for


@pytest.fixture
def applied(monkeypatch):
    """Counts the layers' calls that the pack serves."""
    apply = mock.create_autospec(SparseLayer._apply_neurons, side_effect=SparseLayer._apply_neurons)
    monkeypatch.setattr(SparseLayer, "_apply_neurons", apply)
    return apply


def plain_model(folder, device):
    config = hf.AutoConfig.from_pretrained(folder / "model")
    return getattr(hf, config.architectures[0]).from_pretrained(folder / "model").to(device)


def load(folder, device, sparse, **settings):
    budgets = {"gpu": "640KiB", "ram": "512KiB"} if device == "cuda" else {"ram": "1MiB"}
    lossy = pytest.warns(match="lossy") if sparse == "predicted" else contextlib.nullcontext()
    with lossy:
        return overspill.load(folder / "pack", sparse=sparse, device=device, **budgets | settings)


def logits_of(model, rows=2, length=9):
    tokens = torch.randint(3, 300, (rows, length), generator=torch.Generator().manual_seed(1))
    outputs = model.generate(
        input_ids=tokens.to(model.device),
        min_new_tokens=6,
        max_new_tokens=6,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack(outputs.logits)


def assert_alike(model, plain):
    for rows in (1, 2, 4):  # On the CPU, the number of tokens in a pass chooses the kernels.
        logits = logits_of(model, rows), logits_of(plain, rows)
        torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)


def read_by(model, work):
    before = overspill.report(model).moved_bytes["disk_read"]
    work()
    return overspill.report(model).moved_bytes["disk_read"] - before


def mask_like_the_predictors(plain, pack):
    for layer in pack.layers:
        a, b, c = (part.to(plain.device) for part in predictor_of(layer))
        plain.get_submodule(layer.first).register_forward_hook(
            lambda _, args, out, a=a, b=b, c=c: out * ((args[0] @ a.T) @ b.T + c > 0)
        )


@pytest.mark.parametrize("kind", KINDS)
def test_exact_is_the_model_and_predicted_is_the_model_less_its_misses(kind, packed, device):
    folder = packed(kind)
    plain = plain_model(folder, device)
    for mode in ("exact", "off", None):
        model = load(folder, device, mode)
        assert_alike(model, plain)
        assert overspill.report(model).features["sparse"] in ([mode] if mode else ["exact", "off"])
    predicted = load(folder, device, "predicted")
    assert not torch.allclose(logits_of(predicted), logits_of(plain), atol=1e-4, rtol=1e-4)
    roomy = load(folder, device, "predicted", gpu="8MiB", ram="8MiB")
    for rows in (1, 2):
        logits = logits_of(predicted, rows), logits_of(roomy, rows)
        assert torch.equal(*logits), "the cache changed a result"
    mask_like_the_predictors(plain, read_pack(folder / "pack"))
    assert_alike(predicted, plain)
    assert predicted.state_dict().keys() == plain.state_dict().keys()


@pytest.mark.parametrize("mode", ["exact", "predicted"])
@pytest.mark.parametrize(("kind", "has_graphs"), [("opt", False), ("llama", False), ("opt", True)])
def test_sparse_layers_are_replayed_with_their_own_bits(
    kind, has_graphs, mode, packed, device, monkeypatch
):
    if has_graphs and device == "cpu":
        imitate_graphs(monkeypatch)
    model = load(packed(kind), device, mode, **{"ram" if device == "cpu" else "gpu": "2MiB"})
    for rows in 1, 2:
        with without_replay():
            expected = logits_of(model, rows)
        assert torch.equal(logits_of(model, rows), expected)
        logits_of(model, rows)
        report = overspill.report(model)
        assert (len(report.replayed), report.not_replayed) == (SIZES["layers"], {})
    assert report.placement_bytes["weights"]["disk"] > 0, "the pack should be in use"


@pytest.mark.parametrize("kind", ["opt", "llama"])
def test_a_replay_computes_a_layer_whole_once_the_pack_is_outdated(kind, packed):
    model, plain = load(packed(kind), "cpu", "exact", ram="2MiB"), plain_model(packed(kind), "cpu")
    logits_of(model)
    assert len(overspill.report(model).replayed) == SIZES["layers"]
    down = read_pack(packed(kind) / "pack").layers[1].down
    values = torch.randn_like(plain.get_submodule(down).weight) / 9
    for each in model, plain:
        each.get_submodule(down).weight.data.copy_(values)
    with mock.patch.object(Handle, "reads_records", lambda *_: True):  # As if it had just been.
        assert_alike(model, plain)


@needs_gpu
@pytest.mark.parametrize("width", [64, 34])  # The second's vectors are not whole 16-byte words.
@pytest.mark.parametrize("mode", ["exact", "predicted"])
def test_records_cross_the_link_intact_whether_or_not_ram_is_pinned(
    mode, width, tmp_path, monkeypatch
):
    plain = relu_model("opt", width, neurons=2048, layers=4)
    pack = pack_of(plain, tmp_path)
    plain.cuda()
    if mode == "predicted":
        mask_like_the_predictors(plain, pack)
    budget = sum(weight.nbytes for weight in plain.parameters()) * 2 // 3
    for pinning in ("on", "off"):
        monkeypatch.setenv("OVERSPILL_PINNING", pinning)
        model = load(tmp_path, "cuda", mode, gpu=budget, ram="8MiB")
        assert_alike(model, plain)
        assert overspill.report(model).moved_bytes["from_device"] > 0, "none was displaced"


@needs_gpu
@pytest.mark.parametrize("mode", ["exact", "predicted"])
@pytest.mark.parametrize("kind", ["opt", "llama"])
def test_the_cores_multiply_the_dense_matrices_that_live_in_ram(kind, mode, tmp_path):
    plain = relu_model(kind, 512, neurons=1024, layers=6)
    pack = pack_of(plain, tmp_path)
    plain.cuda()
    if mode == "predicted":
        mask_like_the_predictors(plain, pack)
    model = load(tmp_path, "cuda", mode, gpu="24MiB", ram="96MiB")
    assert_alike(model, plain)
    report = overspill.report(model)
    assert report.moved_bytes["host_products"] > 0
    assert report.features["sparse"] == mode and not report.not_replayed


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("mode", ["exact", "predicted"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_cores_take_the_neurons_in_ram_and_no_bit_changes(kind, mode, dtype, tmp_path):
    plain = relu_model(kind, 72, neurons=2048, layers=4).to(dtype)
    pack = pack_of(plain, tmp_path)
    budget = sum(weight.nbytes for weight in plain.parameters()) * 2 // 3
    split, fetched = (load(tmp_path, "cuda", mode, gpu=budget, ram=r) for r in ("64MiB", "512KiB"))
    for rows in 1, 3:
        assert torch.equal(logits_of(split, rows), logits_of(fetched, rows))
    assert overspill.report(split).moved_bytes["host_products"] > 0
    assert not overspill.report(fetched).moved_bytes.get("host_products")
    if dtype == torch.float16:
        return
    plain.cuda()
    if mode == "predicted":
        # A bias that the predictor has learnt. Graphs that were captured must then not use it.
        assert kind != "opt" or not overspill.report(split).not_replayed
        for each in (plain, split):
            for layer in pack.layers:
                first = each.get_submodule(layer.first)
                (first.weight if first.bias is None else first.bias).data.mul_(0.5)
    assert_alike(split, plain)


def test_records_are_read_once_for_a_long_prompt_and_not_again_while_they_fit(packed, device):
    folder = packed("opt")
    records = Path(read_pack(folder / "pack").records_path).stat().st_size
    tokens = torch.randint(3, 300, (4, 100), device=device)
    with torch.no_grad():
        model = load(folder, device, "predicted", gpu="1MiB")
        assert 0.5 * records < read_by(model, lambda: model(tokens)) < 1.5 * records
        model = load(folder, device, "predicted", gpu="8MiB", ram="8MiB")
        assert read_by(model, lambda: model(tokens[:1, :1])) > 0
        assert read_by(model, lambda: model(tokens[:1, :1])) == 0


@pytest.mark.parametrize("change", ["edit", "replace", "adapt", "hook", "wrap"])
@runs_whole
def test_a_changed_layer_is_not_served_from_the_pack(change, packed):
    models = [
        load(packed("llama"), "cpu", "exact", ram="2MiB"),
        plain_model(packed("llama"), "cpu"),
    ]
    before = logits_of(models[0])
    for model in models:
        torch.manual_seed(0)
        layer = model.model.layers[1].mlp
        if change == "edit":
            layer.down_proj.weight.data.copy_(torch.randn(64, 512) / 10)
        elif change == "replace":
            layer.up_proj.weight = torch.nn.Parameter(torch.randn(512, 64) / 10)
        elif change == "wrap":
            layer.down_proj.forward = lambda x, inner=layer.down_proj.forward: inner(3 * x)
        elif change == "hook":
            layer.act_fn.register_forward_hook(lambda _, args, out: out + 1)
        else:
            config = peft.LoraConfig(target_modules=["gate_proj"], init_lora_weights=False)
            peft.get_peft_model(model, config).eval()
    assert_alike(*models)
    assert not torch.allclose(logits_of(models[0]), before, atol=1e-3)


@pytest.mark.parametrize("change", ["edit", "replace", "remove"])
@runs_whole
def test_a_predictor_is_not_used_once_the_bias_that_it_learnt_has_changed(change, packed):
    models = load(packed("opt"), "cpu", "predicted", ram="2MiB"), plain_model(packed("opt"), "cpu")
    logits_of(models[0])
    for layer in (each for model in models for each in model.model.decoder.layers):
        if change == "edit":
            layer.fc1.bias.data.add_(0.5)
        else:
            layer.fc1.bias = torch.nn.Parameter(torch.ones(512)) if change == "replace" else None
    assert_alike(*models)


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook"])
@runs_whole
def test_hooks_on_every_module_are_obeyed(kind, packed):
    def double_the_relu(module, args, *outputs):
        return 2 * (*outputs, *args)[0] if isinstance(module, torch.nn.ReLU) else None

    model, plain = load(packed("opt"), "cpu", "exact"), plain_model(packed("opt"), "cpu")
    before = logits_of(model)
    with getattr(every_module, f"register_module_{kind}")(double_the_relu):
        assert_alike(model, plain)
        assert not torch.allclose(logits_of(model), before, atol=1e-3)


class Doubled(torch.nn.Linear):
    def forward(self, inputs):
        return 2 * super().forward(inputs)


class GeluForRelu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is functional.relu:
            return functional.gelu(args[0])
        return function(*args, **kwargs or {})


PATCHES = {
    "Linear": (torch.nn.Linear, "forward"),
    "linear": (functional, "linear"),
    "relu": (functional, "relu"),
    "torch.relu": (torch, "relu"),
}
FORMULAS = {
    "squared": lambda m, x: m.down_proj(30 * m.act_fn(m.gate_proj(x)) ** 2 * m.up_proj(x)),
    "ungated": lambda m, x: m.down_proj(m.act_fn(m.gate_proj(x))),
    "no relu": lambda m, x: m.down_proj(m.gate_proj(x) * m.up_proj(x)),
    "swapped": lambda m, x: m.down_proj(m.act_fn(m.up_proj(x)) * m.gate_proj(x)),
    "two inputs": lambda m, x: m.down_proj(m.act_fn(m.gate_proj(x)) * m.up_proj(x.mul_(3))),
    "in place": lambda m, x: m.down_proj((m.act_fn(m.gate_proj(x)) * m.up_proj(x)).mul_(3)),
    "changed after use": lambda m, x: m.down_proj(
        (m.act_fn(gate := m.gate_proj(x)) * m.up_proj(x)) + gate.neg_() / 9
    ),
    "dropped": lambda m, x: m.down_proj(
        functional.dropout(m.act_fn(m.gate_proj(x)) * m.up_proj(x), p=1.0)
    ),
}


@pytest.mark.parametrize("formula", FORMULAS)
@pytest.mark.parametrize("mode", ["exact", "predicted"])
@runs_whole
def test_a_layer_that_computes_something_else_runs_whole(
    formula, mode, packed, monkeypatch, device
):
    plain = plain_model(packed("llama"), device)
    before = logits_of(plain)
    monkeypatch.setattr(type(plain.model.layers[0].mlp), "forward", FORMULAS[formula])
    assert not torch.allclose(logits_of(plain), before, atol=1e-3)
    assert_alike(load(packed("llama"), device, mode, gpu="2MiB", ram="2MiB"), plain)


@pytest.mark.parametrize(
    "change", ["kept relu", "class", *PATCHES, "function mode", "dispatch mode"]
)
@runs_whole
def test_other_code_for_a_layers_parts_is_obeyed(change, packed, monkeypatch):
    models = load(packed("opt"), "cpu", "predicted", ram="2MiB"), plain_model(packed("opt"), "cpu")
    before = logits_of(models[1])
    for layer in (each for model in models for each in model.model.decoder.layers):
        if change == "kept relu":
            layer.earlier, layer.activation_fn = layer.activation_fn, torch.nn.GELU()
        elif change == "class":
            layer.fc2.__class__ = Doubled
    if change in PATCHES:
        owner, name = PATCHES[change]
        stock = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, functools.wraps(stock)(lambda *args, **kw: 2 * stock(*args, **kw))
        )
    modes = {"function mode": GeluForRelu, "dispatch mode": DoubledProducts}
    with modes.get(change, contextlib.nullcontext)():
        assert not torch.allclose(logits_of(models[1]), before, atol=1e-3)
        assert_alike(*models)


@pytest.mark.parametrize(("owner", "name"), [(functional, "silu"), (torch.Tensor, "tanh")])
@runs_whole
def test_a_patch_acts_once_on_a_layers_values(owner, name, packed, monkeypatch):
    models = load(packed("llama"), "cpu", "exact"), plain_model(packed("llama"), "cpu")
    stock = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kw: 9 * stock(*args, **kw))
    monkeypatch.setattr(
        type(models[1].model.layers[0].mlp),
        "forward",
        lambda m, x: m.down_proj(getattr(owner, name)(m.gate_proj(x))),
    )
    assert_alike(*models)


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("mode", ["exact", "predicted"])
@runs_whole
def test_hooks_inside_a_layer_get_its_true_values(mode, grad_mode, packed):
    def seen_in(model):
        layer, seen = model.model.decoder.layers[0], []

        def probe(_, args, normed):
            seen.extend([layer.fc1(normed), layer.fc2(layer.fc1(normed).tanh())])

        layer.final_layer_norm.register_forward_hook(probe)
        layer.activation_fn.register_forward_hook(lambda _, args, out: seen.extend([*args, out]))
        with grad_mode():
            model(torch.arange(3, 12)[None])
        assert {type(each) for each in seen} == {torch.Tensor}
        return seen

    model = load(packed("opt"), "cpu", mode, ram="2MiB")
    torch.testing.assert_close(seen_in(model), seen_in(plain_model(packed("opt"), "cpu")))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("setting", ["inference", "autocast", "default device"])
def test_the_pack_is_used_in_common_settings(kind, setting, packed, device, applied):
    model, plain = load(packed(kind), device, "exact"), plain_model(packed(kind), device)
    tokens = torch.arange(3, 12, device=device)[None]
    arguments = {"decoder_input_ids": tokens} if "t5" in kind else {}
    settings = {
        "inference": torch.inference_mode(),
        "autocast": torch.autocast(device, torch.bfloat16),
        "default device": torch.device(device),
    }
    with torch.no_grad(), settings[setting]:
        actual, expected = (each(tokens, **arguments).logits for each in (model, plain))
    assert applied.call_count == SIZES["layers"]
    rounding = 0.03 if setting == "autocast" else 1e-5
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=rounding * expected.abs().max().item()
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [None, torch.bfloat16, torch.float16])
def test_t5_in_16_bits_uses_the_pack(dtype, autocast, applied, tmp_path):
    torch.manual_seed(0)
    pack_of(relu_model("t5"), tmp_path, dtype=dtype)
    model = load(tmp_path, "cpu", "exact", dtype=dtype)
    plain = hf.T5ForConditionalGeneration.from_pretrained(tmp_path / "model", dtype=dtype)
    tokens = torch.arange(3, 12)[None]
    with torch.no_grad(), torch.autocast("cpu", autocast, autocast is not None):
        actual, expected = (m(tokens, decoder_input_ids=tokens).logits for m in (model, plain))
    assert applied.call_count == 2
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.03 * expected.abs().max().item())


@torch.no_grad()
def test_a_nan_in_one_row_stays_there_and_the_pack_is_used(packed, applied):
    models = load(packed("llama"), "cpu", "exact"), plain_model(packed("llama"), "cpu")
    inputs = torch.randn(3, 64)
    inputs[1, 5] = torch.nan
    torch.testing.assert_close(*(m.model.layers[0].mlp(inputs) for m in models), equal_nan=True)
    assert applied.call_count == 1


def through_data(values):
    buffer = torch.empty(0)
    buffer.data = values
    return buffer


UNANNOUNCED_USES = {
    "tensor": torch.tensor,
    "as_tensor": lambda values: torch.as_tensor(values, dtype=torch.float64).float(),
    "asarray": lambda values: torch.asarray(values, copy=True),
    "new_tensor": torch.ones(1).new_tensor,
    "Tensor": torch.Tensor,
    "data": through_data,
    "vmap": torch.vmap(torch.tanh),
}


@pytest.mark.parametrize("use", UNANNOUNCED_USES.values(), ids=UNANNOUNCED_USES)
@pytest.mark.filterwarnings("ignore:To copy construct")
@runs_whole
@torch.no_grad()
def test_a_use_that_pytorch_does_not_announce_is_right_or_refused(use, packed, monkeypatch):
    models = load(packed("llama"), "cpu", "exact"), plain_model(packed("llama"), "cpu")
    layers, inputs = [each.model.layers[0].mlp for each in models], torch.randn(3, 64)
    hooks = [each.act_fn.register_forward_hook(lambda _, args, out: use(out)) for each in layers]
    torch.testing.assert_close(*(each(inputs) for each in layers))
    for hook in hooks:
        hook.remove()
    monkeypatch.setattr(type(layers[0]), "forward", lambda m, x: use(m.gate_proj(x)) + 1)
    with pytest.raises(RuntimeError, match=r"Call \.clone\(\) on them first"):
        layers[0](inputs)
    monkeypatch.setattr(type(layers[0]), "forward", lambda m, x: use(m.gate_proj(x).clone()) + 1)
    torch.testing.assert_close(*(each(inputs) for each in layers))


@pytest.mark.parametrize("first_is_cast", [False, True])
@runs_whole
@torch.no_grad()
def test_a_value_has_the_autocast_of_where_it_was_made(first_is_cast, packed, monkeypatch):
    def forward(layer, inputs):
        with torch.autocast("cpu", enabled=first_is_cast):
            values = layer.gate_proj(inputs)
        with torch.autocast("cpu", enabled=not first_is_cast):
            return values + 1

    models = load(packed("llama"), "cpu", "exact"), plain_model(packed("llama"), "cpu")
    monkeypatch.setattr(type(models[1].model.layers[0].mlp), "forward", forward)
    inputs = torch.randn(3, 64)
    torch.testing.assert_close(*(each.model.layers[0].mlp(inputs) for each in models))


@pytest.mark.parametrize("cause", ["a hook", "a patch", "something other"])
@torch.no_grad()
def test_a_layer_that_cannot_use_the_pack_is_named_once(cause, packed, monkeypatch):
    model = load(packed("llama"), "cpu", "exact", ram="2MiB")
    layer = model.model.layers[0].mlp
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        logits_of(model)
        with torch.enable_grad():
            model(torch.tensor([[3]]))
        logits_of(model)
        assert not [each for each in caught if "the pack" in str(each.message)]
        if cause == "a hook":
            layer.act_fn.register_forward_hook(lambda *_: None)
        elif cause == "a patch":
            monkeypatch.setattr(functional, "relu", lambda x, inplace: x.clamp(min=0))
        else:
            monkeypatch.setattr(type(layer), "forward", FORMULAS["squared"])
        logits_of(model)
    [text] = [str(each.message) for each in caught if "the pack" in str(each.message)]
    assert text.startswith("model.layers.0.mlp cannot use") and cause in text


@runs_whole
@torch.no_grad()
def test_the_pack_is_soon_used_again_however_long_a_hook_was_there(packed, applied):
    model, token = load(packed("llama"), "cpu", "exact", ram="2MiB"), torch.tensor([[3]])
    with model.model.layers[0].mlp.down_proj.register_forward_hook(lambda *_: None):
        for _ in range(130):
            model(token)
    assert applied.call_count == 0
    for _ in range(32):
        model(token)
    assert applied.call_count >= SIZES["layers"]


def test_forward_mode_derivatives_are_the_models(packed):
    assert_same_tangents(load(packed("opt"), "cpu", "exact"), plain_model(packed("opt"), "cpu"))


def test_a_matrix_called_by_itself_and_gradients_are_the_models(packed):
    model, plain = load(packed("opt"), "cpu", "predicted"), plain_model(packed("opt"), "cpu")
    inputs, tokens = torch.randn(3, 64), torch.arange(3, 12)[None]
    with torch.no_grad():
        torch.testing.assert_close(*(m.model.decoder.layers[0].fc1(inputs) for m in (model, plain)))
    torch.testing.assert_close(*(m(tokens, labels=tokens).loss for m in (model, plain)))


@pytest.mark.parametrize("ram", ["1MiB", "8MiB"])
def test_one_tokens_products_are_the_engines_unless_pytorch_would_do_more(ram, packed):
    model = load(packed("opt"), "cpu", "exact", ram=ram)
    plain = plain_model(packed("opt"), "cpu")
    ours, theirs = (each.model.decoder.layers[0].self_attn.q_proj for each in (model, plain))
    vector = torch.randn(1, 128)[:, ::2]
    with torch.no_grad():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            outputs = ours(vector)
            theirs(vector)
        assert [event.name for event in profile.events()].count("aten::linear") == 1
        torch.testing.assert_close(outputs, theirs(vector))
        with torch.autocast("cpu"):
            torch.testing.assert_close(ours(vector), theirs(vector))
        for wrong in (vector.bfloat16(), vector.T, vector[:, 1:]):
            with pytest.raises(RuntimeError):
                ours(wrong)
        for each in (ours, theirs):
            each.weight.mul_(3)
        torch.testing.assert_close(ours(vector), theirs(vector))
    vector.requires_grad_()
    gradients = (torch.autograd.grad(each(vector).sum(), vector) for each in (ours, theirs))
    torch.testing.assert_close(*gradients)


def test_damage_and_other_weights_are_refused_by_name(packed, tmp_path):
    shutil.copytree(packed("opt") / "pack", tmp_path / "pack")
    records = Path(read_pack(tmp_path / "pack").records_path)
    records.write_bytes(bytes(records.stat().st_size))
    with pytest.raises(overspill.FormatError, match=f"{records.name} is damaged at neuron"):
        logits_of(load(tmp_path, "cpu", "exact"))
    relu_model("opt", **SIZES).save_pretrained(tmp_path / "other")
    (tmp_path / "pack" / "overspill-source.json").write_text('{"source": "../other"}')
    with pytest.raises(overspill.FormatError, match="made for other weights"):
        load(tmp_path, "cpu", "exact")


def test_a_packs_folder_never_hides_weights_that_were_saved_there(packed, tmp_path):
    shutil.copytree(packed("opt") / "pack", tmp_path / "pack")
    model = load(tmp_path, "cpu", "exact")
    with pytest.raises(overspill.StorageError, match="holds a pack"):
        model.save_pretrained(tmp_path / "pack")
    relu_model("opt", **SIZES).save_pretrained(tmp_path / "pack")
    with pytest.raises(overspill.FormatError, match=r"also model\.safetensors"):
        load(tmp_path, "cpu", None)


def test_mistakes_and_models_without_sparsity(packed, tmp_path):
    with pytest.raises(overspill.Error, match="overspill pack"):
        overspill.load(packed("opt") / "model", sparse="exact")
    with pytest.raises(overspill.Error, match="sparse is 'yes'"):
        load(packed("opt"), "cpu", "yes")
    with pytest.raises(overspill.Error, match="pack the model again with that dtype"):
        load(packed("opt"), "cpu", "exact", dtype="bfloat16")
    llama().save_pretrained(tmp_path / "model")
    with pytest.warns(match="use SiLU, not ReLU.* streamed densely"):
        model = overspill.load(tmp_path / "model", sparse="predicted", device="cpu", ram="1MiB")
    assert_alike(model, plain_model(tmp_path, "cpu"))


@pytest.mark.parametrize("version", ["version-1", "version-2"])
@torch.no_grad()
def test_a_stored_pack_decodes(version, device):
    folder = STORED / version
    plain = plain_model(folder, device)
    for mode in ("exact", "predicted"):
        model = load(folder, device, mode, gpu="8MiB", ram="8MiB")
        if mode == "predicted":
            mask_like_the_predictors(plain, read_pack(folder / "pack"))
        for length in (8, 1):
            tokens = torch.arange(2, 2 + length, device=device)[None]
            torch.testing.assert_close(model(tokens).logits, plain(tokens).logits)


@pytest.mark.parametrize("kind", ["opt", "t5"])
def test_the_command_takes_a_pack(kind, tmp_path):
    save_with_tokenizer(tmp_path / "model", ["the fjord is deep and the water is cold"] * 9)
    plain = relu_model(kind)
    plain.save_pretrained(tmp_path / "model")
    pack_of(plain, tmp_path)
    words = hf.AutoTokenizer.from_pretrained(tmp_path / "model")("the fjord", return_tensors="pt")
    expected = plain.generate(words.input_ids, max_new_tokens=5, do_sample=False)[0].tolist()
    flags = (
        str(tmp_path / "pack"),
        "--prompt",
        "the fjord",
        "--max-new-tokens",
        "5",
        "--device",
        "cpu",
    )
    result = result_of(command("generate", *flags, "--sparse", "exact", "--json"))
    assert result["token_ids"] == expected[1 if kind == "t5" else words.input_ids.shape[1] :]
    assert (
        "Predicted sparsity is lossy" in command("generate", *flags, "--sparse", "predicted").stderr
    )
