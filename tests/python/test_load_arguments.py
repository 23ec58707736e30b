"""overspill.load beside from_pretrained, over folders and arguments."""

import shutil
import threading
import zipfile

import pytest
import safetensors.torch
import torch
import transformers

import overspill
from hub_support import keep_code_in
from load_support import CAUSAL, assert_loads_alike, assert_same_model, edit, saved, with_own_code
from overspill._files.model.checkpoint import find_tensors, read_config
from overspill._files.pack.source import fingerprint


@pytest.fixture
def folder(tmp_path):
    return saved(tmp_path / "model")


def other_weights(folder):
    other = saved(folder.parent / "other", seed=1)
    return safetensors.torch.load_file(other / "model.safetensors")


def in_a_subfolder(folder):
    edit(saved(folder / "inner", seed=1) / "generation_config.json", max_length=7)
    return {"subfolder": "inner"}


def with_a_variant(folder):
    saved(folder, seed=1, variant="other", max_shard_size="100KB")
    return {"variant": "other"}


def with_an_archive_too(folder):
    torch.save(other_weights(folder), folder / "pytorch_model.bin")
    return {"use_safetensors": False}


def named_by_the_config(folder):
    safetensors.torch.save_file(other_weights(folder), folder / "named.safetensors")
    edit(folder / "config.json", transformers_weights="named.safetensors")


def with_other_keys(folder):
    tensors = {f"old.{name}": value for name, value in other_weights(folder).items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    return {"key_mapping": {r"^old\.": ""}}


def with_dtype_in_the_index(folder):
    (folder / "model.safetensors").unlink()
    saved(folder, max_shard_size="100KB")
    edit(folder / "config.json", dtype=None)
    edit(folder / "model.safetensors.index.json", metadata={"dtype": "bfloat16"})


def with_dtype_in_the_weights(folder):
    tensors = {name: value.bfloat16() for name, value in other_weights(folder).items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    edit(folder / "config.json", dtype=None)


def with_a_stale_index(folder):
    (folder / "model.safetensors").rename(folder / "part.safetensors")
    index = '{"metadata": {}, "weight_map": {"gone": "part.safetensors"}}'
    (folder / "model.safetensors.index.json").write_text(index)


def with_generation_in_the_config(folder):
    (folder / "generation_config.json").unlink()
    edit(folder / "config.json", num_beams=3, no_repeat_ngram_size=2)


def with_a_config_object(folder):
    config = transformers.AutoConfig.from_pretrained(folder, rms_norm_eps=0.5)
    (folder / "config.json").unlink()
    return {"config": config, "attn_implementation": "eager"}


def with_a_config_elsewhere(folder):
    elsewhere = shutil.copy(folder / "config.json", folder.parent / "elsewhere.json")
    edit(elsewhere, rms_norm_eps=0.5)
    return {"config": elsewhere, "auto_class": transformers.LlamaForCausalLM}


FOLDERS = [
    in_a_subfolder,
    with_a_variant,
    with_an_archive_too,
    named_by_the_config,
    with_other_keys,
    with_dtype_in_the_index,
    with_dtype_in_the_weights,
    with_a_stale_index,
    with_generation_in_the_config,
    with_a_config_object,
    with_a_config_elsewhere,
]


@pytest.mark.parametrize("prepare", FOLDERS)
def test_folders(folder, prepare):
    assert_loads_alike(folder, **prepare(folder) or {})


@pytest.mark.parametrize(
    "arguments",
    [
        {"dtype": "auto"},
        {"dtype": "half"},
        {"dtype": {"": "bfloat16"}, "auto_class": transformers.LlamaForCausalLM},
        {"torch_dtype": torch.bfloat16},
        {"dtype": torch.float16, "torch_dtype": torch.bfloat16},
        {"rms_norm_eps": 0.5, "use_cache": True, "attn_implementation": "eager"},
        {"num_hidden_layers": 1, "low_cpu_mem_usage": True, "code_revision": "main"},
        {"use_cache": True, "auto_class": transformers.LlamaForCausalLM},
        {"generation_config": transformers.GenerationConfig(max_new_tokens=3)},
        {"vocab_size": 200, "ignore_mismatched_sizes": True},
        {"num_labels": 3, "auto_class": transformers.AutoModelForTokenClassification},
        {"use_kernels": False, "weights_only": False, "disable_mmap": True},
    ],
    ids=",".join,
)
def test_arguments(folder, arguments):
    assert_loads_alike(folder, **arguments)


def test_loading_info(folder):
    arguments = {"output_loading_info": True}
    auto_class = transformers.AutoModelForSequenceClassification
    _, info = overspill.load(folder, auto_class=auto_class, **arguments)
    assert info == auto_class.from_pretrained(folder, **arguments)[1]
    assert info["missing_keys"] == {"score.weight"}


def test_a_models_class_reads_its_own_part_of_a_config(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    sizes["num_hidden_layers"] = 1
    config = transformers.CLIPConfig(text_config=sizes | {"vocab_size": 99}, vision_config=sizes)
    transformers.CLIPModel(config).save_pretrained(tmp_path)
    assert_loads_alike(tmp_path, auto_class=transformers.CLIPTextModel)


def test_a_class_with_a_from_pretrained_of_its_own(folder):
    """It sees the true folder, and can load other models and change weights."""
    other = saved(folder.parent / "other", seed=1)

    class Own(transformers.LlamaForCausalLM):
        @classmethod
        def from_pretrained(cls, source, **kwargs):
            model = super().from_pretrained(source, **kwargs)
            model.helpers = [CAUSAL.from_pretrained(other)]
            model.lm_head.weight.data = model.lm_head.weight.data * len(str(source))
            return model

    model = assert_loads_alike(folder, auto_class=Own)
    assert type(model.helpers[0].lm_head.weight) is torch.nn.Parameter


def test_a_models_own_generate(folder, monkeypatch, tmp_path):
    keep_code_in(monkeypatch, tmp_path)
    (folder / "custom_generate").mkdir()
    (folder / "custom_generate/generate.py").write_text("def generate(model): return 'own'")
    assert assert_loads_alike(folder, trust_remote_code=True).generate() == "own"
    assert "generate" not in vars(assert_loads_alike(folder))


@pytest.mark.parametrize("is_trusted", [False, True])
def test_a_models_own_code_runs_only_if_trusted(folder, monkeypatch, tmp_path, is_trusted):
    keep_code_in(monkeypatch, tmp_path)
    model = assert_loads_alike(with_own_code(folder, 2), trust_remote_code=is_trusted)
    assert (type(model).__name__ == "Own") == is_trusted


def test_kernels_are_chosen_for_the_models_device(folder, device, monkeypatch):
    calls = []

    def note(model, use_kernels, *_, **__):
        calls.append((use_kernels, model.device.type, overspill.report(model) is not None))

    monkeypatch.setattr(transformers.PreTrainedModel, "set_use_kernels", note)
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    for wanted in (True, False):
        overspill.load(folder, device=device, use_kernels=wanted)
    assert calls == [(True, device, True), (False, device, True)]


def test_other_threads_load_as_usual_meanwhile(folder):
    models = []

    class Waiting(transformers.LlamaForCausalLM):
        @classmethod
        def from_pretrained(cls, *args, **kwargs):
            thread = threading.Thread(target=lambda: models.append(CAUSAL.from_pretrained(folder)))
            thread.start()
            thread.join()
            return super().from_pretrained(*args, **kwargs)

    overspill.load(folder, auto_class=Waiting)
    assert {type(model.lm_head.weight) for model in models} == {torch.nn.Parameter}


def zip_again(path, compression, reverse=False):
    with zipfile.ZipFile(path) as archive:
        members = [(name, archive.read(name)) for name in archive.namelist()]
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.writestr(members[0][0].partition("/")[0] + "/", "")
        for name, data in members[::-1] if reverse else members:
            archive.writestr(name, data)


def as_archive(folder):
    """With a strided tensor, and one that starts within its storage."""
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["lm_head.weight"].T.contiguous().T
    tensors["model.norm.weight"] = torch.cat([torch.zeros(3), tensors["model.norm.weight"]])[3:]
    torch.save(tensors, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    return folder / "pytorch_model.bin"


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_an_archive_that_was_zipped_again(tight, folder, compression, reverse):
    """from_pretrained maps the file, so it cannot be the oracle for a compressed one."""
    plain = CAUSAL.from_pretrained(folder, device_map=tight["device"])
    path = as_archive(folder)
    marks = fingerprint(find_tensors(str(folder), None, None)).tensors
    zip_again(path, compression, reverse)
    assert_same_model(overspill.load(folder, **tight), plain)
    assert fingerprint(find_tensors(str(folder), None, None)).tensors == marks


def test_a_damaged_compressed_archive_is_refused(folder):
    zip_again(path := as_archive(folder), zipfile.ZIP_DEFLATED)
    with zipfile.ZipFile(path) as archive:
        member = max(archive.infolist(), key=lambda each: each.file_size)
    with open(path, "r+b") as file:
        file.seek(member.header_offset + member.compress_size // 2)
        file.write(b"damage")
    with pytest.raises(overspill.FormatError, match=r"pytorch_model\.bin is damaged"):
        overspill.load(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dtype": "int8"}, "dtype as torch.int8"),
        ({"dtype": "nonsense"}, "nonsense"),
        ({"vocab_size": 10**12}, "vocab_size as 1000000000000"),
        ({"attention_dropout": 2.0}, "attention_dropout as 2.0"),
        ({"attention_dropout": float("nan")}, "attention_dropout as nan"),
        ({"num_hidden_layers": -1}, "num_hidden_layers as -1"),
        ({"num_hidden_layers": 10**9}, "from 0 to 10,000"),
        ({"hidden_size": "x"}, "hidden_size"),
        ({"architectures": 3}, "list of names"),
        ({"architectures": [3]}, "list of names"),
        ({"model_type": None}, "model_type"),
        ({"text_config": {"num_hidden_layers": -1}}, "num_hidden_layers as -1"),
        ("[]", "cannot load the model"),
        pytest.param("[" * 100_000, "cannot load the model", id="deep"),
    ],
)
def test_a_damaged_config_is_named(folder, change, message):
    if isinstance(change, str):
        (folder / "config.json").write_text(change)
    else:
        edit(folder / "config.json", **change)
    for read in (read_config, overspill.load):
        with pytest.raises(overspill.FormatError, match=message):
            read(str(folder))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("config.json", {"hidden_act": "none such"}),
        ("config.json", {"num_key_value_heads": 0}),
        ("generation_config.json", {"max_new_tokens": "x"}),
    ],
)
def test_settings_that_no_model_can_be_built_from_are_refused(folder, name, change):
    edit(folder / name, **change)
    with pytest.raises(overspill.FormatError, match="cannot load the model"):
        overspill.load(folder)


def test_an_unknown_value_is_named(folder):
    edit(folder / "config.json", hidden_act="SILU")
    with pytest.raises(overspill.FormatError, match=r"'SILU' .* not a known value"):
        overspill.load(folder)


def test_an_argument_can_mend_a_config(folder):
    edit(folder / "config.json", attention_dropout=2.0)
    assert_loads_alike(folder, attention_dropout=0.0)


def tiny_encoder(kind, **settings):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    return kind(num_hidden_layers=1, **sizes | settings)


def without_a_pooler():
    config = tiny_encoder(transformers.BertConfig, vocab_size=9)
    return transformers.BertModel(config, add_pooling_layer=False), {}


def without_a_mask_embedding():
    config = tiny_encoder(transformers.Wav2Vec2Config, conv_dim=[4] * 7)
    model = transformers.Wav2Vec2ForCTC(config)
    del model.wav2vec2.masked_spec_embed
    return model, {}


def given_cross_attention():
    config = transformers.GPT2Config(vocab_size=9, n_embd=16, n_layer=1, n_head=2)
    return transformers.GPT2LMHeadModel(config), {"add_cross_attention": True}


@pytest.mark.parametrize(
    "case", [without_a_pooler, without_a_mask_embedding, given_cross_attention]
)
def test_weights_that_a_sound_checkpoint_lacks_are_made(tmp_path, case):
    original, settings = case()
    original.save_pretrained(tmp_path)
    settings |= {"output_loading_info": True}
    plain, expected = type(original).from_pretrained(tmp_path, **settings)
    model, info = overspill.load(tmp_path, device="cpu", **settings)
    assert info["missing_keys"] == expected["missing_keys"] != set()
    state = model.state_dict()
    assert state.keys() == plain.state_dict().keys()
    assert all(torch.equal(state[name], value) for name, value in original.state_dict().items())
