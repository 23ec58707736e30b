"""overspill.load and save_pretrained, on checkpoints as they are published and as they break."""

import json
import sys

import pytest
import safetensors.torch
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import overspill
from support import assert_identical_weights, assert_trains_alike, language_loss, llama, train

from_pretrained = transformers.AutoModelForCausalLM.from_pretrained


@pytest.fixture
def folder(tmp_path):
    llama().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def rewrite(folder, change):
    tensors = {
        k: v.clone() for k, v in safetensors.torch.load_file(folder / "model.safetensors").items()
    }
    change(tensors)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("shard_size", ["1GB", "100KB"])
@pytest.mark.parametrize(
    ("stored", "wanted"),
    [
        (torch.float32, None),
        (torch.bfloat16, None),
        (torch.float32, torch.bfloat16),
        (torch.bfloat16, torch.float16),
        (torch.float16, torch.float32),
    ],
)
def test_weights_are_read_in_place(tight, tmp_path, shard_size, stored, wanted):
    llama(stored, layers=12).save_pretrained(tmp_path / "model", max_shard_size=shard_size)
    plain = from_pretrained(tmp_path / "model", dtype=wanted).to(tight["device"])
    model = overspill.load(tmp_path / "model", dtype=wanted, **tight)
    assert (type(model), model.dtype, model.training) == (type(plain), plain.dtype, False)
    assert model.config.to_dict() == plain.config.to_dict()
    assert_identical_weights(model, plain)
    assert language_loss(model, 0) == language_loss(plain, 0)
    report = overspill.report(model)
    assert report.placement_bytes["weights"]["disk"] > 0
    assert report.moved_bytes["disk_written"] == report.peak_bytes["disk"] == 0


@pytest.mark.parametrize("ties", ["untied", "stored once", "stored twice"])
def test_train_save_and_load_in_plain_transformers(tight, tmp_path, ties):
    source = tmp_path / "model"
    llama(tied=ties != "untied").save_pretrained(source)
    if ties == "stored twice":
        rewrite(
            source, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"].clone()})
        )
    original = (source / "model.safetensors").read_bytes()
    model = overspill.load(source, attn_implementation="eager", **tight)
    assert_trains_alike(
        from_pretrained(source, attn_implementation="eager").to(tight["device"]), model
    )
    model.save_pretrained(tmp_path / "out")
    saved = from_pretrained(tmp_path / "out")
    assert_identical_weights(saved, model)
    for each in (model, saved):
        assert (each.lm_head.weight is each.model.embed_tokens.weight) == (ties != "untied")
    assert (source / "model.safetensors").read_bytes() == original


@pytest.mark.parametrize("first_budgets", [{}, {"ram": "auto", "gpu": "auto"}])
@pytest.mark.parametrize("shard_size", [None, "1GB"])
def test_saving_over_the_source_and_over_an_earlier_save(tight, folder, first_budgets, shard_size):
    for budgets in (tight | first_budgets, tight, tight | first_budgets):
        model = overspill.load(folder, **budgets)
        model.model.layers[:4].requires_grad_(False)
        train(model, steps=range(1))
        loss = language_loss(model, 0)
        model.save_pretrained(folder, **{"max_shard_size": shard_size} if shard_size else {})
        assert_identical_weights(from_pretrained(folder), model)
        assert language_loss(model, 0) == loss


def test_a_model_that_fits_reads_nothing_after_loading(device, folder):
    model = overspill.load(folder, device=device)
    read = overspill.report(model).moved_bytes["disk_read"]
    train(model)
    report = overspill.report(model)
    assert (report.moved_bytes["disk_read"], report.moved_bytes["disk_written"]) == (read, 0)


def test_keyword_arguments_and_another_head(tight, folder):
    auto_class = transformers.AutoModelForSequenceClassification
    model = overspill.load(folder, auto_class=auto_class, num_labels=5, rms_norm_eps=0.5, **tight)
    assert type(model) is transformers.LlamaForSequenceClassification
    assert (model.score.weight.shape[0], model.config.rms_norm_eps) == (5, 0.5)
    assert 0.01 < model.score.weight.std() < 0.03
    assert_identical_weights(model.model, from_pretrained(folder).model)


def test_random_weights_need_only_a_config(tight, folder):
    (folder / "model.safetensors").unlink()
    model = overspill.load(folder, random_weights=True, dtype=torch.bfloat16, **tight)
    assert model.dtype == torch.bfloat16
    assert not torch.equal(*(layer.mlp.up_proj.weight for layer in model.model.layers[:2]))
    assert train(model).isfinite().all()


NAME = "model.layers.1.mlp.up_proj.weight"


def cut_short(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


def index_naming(shard):
    def damage(folder):
        (folder / "model.safetensors").rename(folder.parent / "elsewhere.safetensors")
        index = {"weight_map": {NAME: shard}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))

    return damage


def quantize(folder):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "gptq", "bits": 4}
    (folder / "config.json").write_text(json.dumps(config))


class Payload:
    def __reduce__(self):
        return pytest.fail, ("code in a checkpoint was run",)


def as_archive(change, **options):
    def convert(folder):
        tensors = safetensors.torch.load_file(folder / "model.safetensors")
        torch.save(change(tensors), folder / "pytorch_model.bin", **options)
        (folder / "model.safetensors").unlink()

    return convert


def with_shared_and_strided_storage(tensors):
    packed = torch.cat(
        [tensors["model.norm.weight"] * 2, tensors["model.embed_tokens.weight"].flatten()]
    )
    embedding = packed[64:].view(-1, 64)
    shared = {
        "model.norm.weight": packed[:64],
        "model.embed_tokens.weight": embedding,
        "lm_head.weight": embedding,
    }
    return tensors | shared | {NAME: tensors[NAME].T.contiguous().T}


def in_two_archives(folder):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    shard_of = {name: f"part-{i % 2}.bin" for i, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        torch.save(
            {name: t for name, t in tensors.items() if shard_of[name] == shard}, folder / shard
        )
    (folder / "pytorch_model.bin.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": shard_of})
    )
    (folder / "model.safetensors").unlink()


def without_prefix(tensors):
    for name in list(tensors):
        tensors[name.removeprefix("model.")] = tensors.pop(name)


FORMS = {
    "archive": as_archive(with_shared_and_strided_storage),
    "sharded archive": in_two_archives,
    "no prefix": lambda f: rewrite(f, without_prefix),
    "float64": lambda f: rewrite(f, lambda t: t.update({NAME: t[NAME].double()})),
}


@pytest.mark.parametrize("form", FORMS)
def test_checkpoints_as_published(tight, folder, form):
    FORMS[form](folder)
    plain = from_pretrained(folder).to(tight["device"])
    model = overspill.load(folder, **tight)
    assert_identical_weights(model, plain)
    assert language_loss(model, 0) == language_loss(plain, 0)
    assert (
        overspill.report(model).moved_bytes["disk_written"] < 2 * plain.get_parameter(NAME).nbytes
    )


def test_the_base_of_a_checkpoint_with_a_prefix(tight, folder):
    model = overspill.load(folder, auto_class=transformers.AutoModel, **tight)
    assert_identical_weights(model, from_pretrained(folder).model)


def test_old_names_are_renamed(tight, tmp_path):
    config = transformers.BertConfig(
        hidden_size=48, num_hidden_layers=1, intermediate_size=8, vocab_size=99
    )
    plain = transformers.BertModel(config)
    for parameter in plain.parameters():
        torch.nn.init.normal_(parameter)
    plain.save_pretrained(tmp_path)

    def rename(tensors):
        for name in list(tensors):
            old = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
            tensors[old] = tensors.pop(name)

    rewrite(tmp_path, rename)
    assert_identical_weights(overspill.load(tmp_path, **tight), plain)


def test_remote_code_needs_the_flag(folder, monkeypatch, tmp_path):
    monkeypatch.setattr(
        transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules")
    )
    monkeypatch.setattr(sys, "path", list(sys.path))
    (folder / "own.py").write_text(
        "import transformers\n"
        "class OwnConfig(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Own(transformers.LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    plain = from_pretrained(folder)
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own"}
    config["auto_map"] = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(overspill.FormatError, match="trust_remote_code=True"):
        overspill.load(folder)
    model = overspill.load(folder, trust_remote_code=True)
    assert type(model).__name__ == "Own"
    assert_identical_weights(model, plain)


DAMAGE = {
    f"no tensor for {NAME}": lambda f: rewrite(f, lambda t: t.pop(NAME)),
    rf"{NAME} in .* has shape \[3\]": lambda f: rewrite(
        f, lambda t: t.update({NAME: torch.ones(3)})
    ),
    r"model\.safetensors .* ends before model\.norm\.weight": cut_short,
    "Git LFS": lambda f: (f / "model.safetensors").write_text("version https://git-lfs.github.com"),
    "header is longer": lambda f: (f / "model.safetensors").write_bytes(b""),
    "no weights": lambda f: (f / "model.safetensors").unlink(),
    r"no config\.json": lambda f: (f / "config.json").unlink(),
    "cannot load the model": lambda f: (f / "config.json").write_text("{"),
    r"lacks absent\.safetensors": index_naming("absent.safetensors"),
    "outside its folder": index_naming("../elsewhere.safetensors"),
    "quantization_config": quantize,
    r"Q4_K_M\.gguf.*GGUF": lambda f: (f / "model.safetensors").rename(f / "model.Q4_K_M.gguf"),
    "holds more than weights": as_archive(lambda tensors: {"model": Payload()}),
    "does not hold a state dict": as_archive(lambda tensors: list(tensors.values())),
    r"before 1\.6": as_archive(dict, _use_new_zipfile_serialization=False),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_checkpoint_is_refused_by_name(folder, message):
    DAMAGE[message](folder)
    with pytest.raises(overspill.FormatError, match=message):
        overspill.load(folder, device="cpu")


def test_a_missing_model_is_named(tmp_path):
    with pytest.raises(overspill.FormatError, match=r"absent.*no such folder"):
        overspill.load(tmp_path / "absent")
    with pytest.raises(overspill.FormatError, match="nobody/absent"):
        overspill.load("nobody/absent", local_files_only=True)


def test_a_header_with_any_byte_changed_is_refused_or_read_within_the_file(tmp_path):
    from overspill._files.model.safetensors import read_header

    whole = safetensors.torch.save({"a": torch.ones(2, 3), "b": torch.ones(5, dtype=torch.int8)})

    @settings(max_examples=300, derandomize=True, deadline=None, database=None)
    @given(st.integers(0, len(whole) - 30), st.sampled_from(b'\0\xff"[]{},-.0123456789eF'))
    def check(position, byte):
        (tmp_path / "file").write_bytes(whole[:position] + bytes([byte]) + whole[position + 1 :])
        try:
            entries = read_header(str(tmp_path / "file"))
        except overspill.FormatError:
            return
        for entry in entries.values():
            size = torch.Size(entry.shape).numel() * entry.dtype.itemsize
            assert 8 <= entry.offset_bytes <= len(whole) - size

    check()
