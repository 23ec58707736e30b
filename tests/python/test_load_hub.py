"""overspill.load beside from_pretrained, with a hub on loopback."""

import io
import sys

import pytest
import torch
import transformers

import overspill
from hub_support import serving
from load_support import (
    CAUSAL,
    assert_loads_alike,
    assert_same_model,
    edit,
    save_adapter,
    saved,
    with_own_code,
)
from overspill._cli.main import app
from support import assert_identical_weights, save_with_tokenizer

NAME = "someone/model"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path / "home") as hub:
        yield hub


def version(folder, number):
    """Every file differs between versions."""
    folder = with_own_code(saved(folder / str(number), number, max_shard_size="150KB"), number)
    edit(folder / "config.json", rms_norm_eps=0.1 * number)
    edit(folder / "generation_config.json", max_length=10 * number)
    return folder


def assert_is_version(model, folder):
    plain = CAUSAL.from_pretrained(folder, trust_remote_code=True)
    plain.config.name_or_path = model.config.name_or_path
    assert_same_model(model, plain)


def test_revisions_of_weights_and_code(hub, tmp_path):
    commit = hub.push(NAME, version(tmp_path, 1), "old")
    hub.push(NAME, version(tmp_path, 2))
    for revision, number in ((commit, 1), (None, 2), ("old", 1)):
        model = assert_loads_alike(NAME, revision=revision, trust_remote_code=True)
        assert_is_version(model, tmp_path / str(number))
    assert_loads_alike(NAME, code_revision="old", trust_remote_code=True)


def test_code_from_another_repository(hub, tmp_path):
    hub.push("someone/code", version(tmp_path, 3))
    hub.push(NAME, with_own_code(saved(tmp_path / "model"), 1, "someone/code--own.Own"), "old")
    assert_loads_alike(NAME, revision="old", trust_remote_code=True)


@pytest.mark.parametrize("during", ["config.json", "own.py", "index.json", "00001-of"])
def test_a_push_during_a_download_changes_nothing(hub, tmp_path, during):
    first, second = version(tmp_path, 1), version(tmp_path, 2)
    commit = hub.push(NAME, first)
    hub.after_download = lambda name: during in name and hub.push(NAME, second)
    model = overspill.load(NAME, device="cpu", trust_remote_code=True)
    assert hub.revisions[NAME]["main"][0] != commit
    assert_is_version(model, first)


def test_a_private_model_in_another_cache_and_then_offline(hub, tmp_path):
    saved(tmp_path / "model/inner", variant="other", max_shard_size="150KB")
    hub.push(NAME, tmp_path / "model")
    hub.tokens[NAME] = "made-up"
    arguments = {"cache_dir": tmp_path / "elsewhere", "subfolder": "inner", "variant": "other"}
    with pytest.raises(overspill.FormatError, match=NAME):
        overspill.load(NAME, **arguments)
    model = overspill.load(NAME, token="made-up", **arguments)
    assert not list((tmp_path / "home").rglob("*.json"))
    downloads = sorted(hub.downloads)
    hub.requests.clear()
    assert_identical_weights(overspill.load(NAME, local_files_only=True, **arguments), model)
    assert hub.requests == []
    assert_loads_alike(NAME, token="made-up", **arguments)
    assert sorted(hub.downloads) == downloads
    hub.downloads.clear()
    overspill.load(NAME, token="made-up", force_download=True, **arguments)
    assert set(hub.downloads) == set(downloads)


def test_a_cached_model_asks_the_hub_no_more_than_from_pretrained_does(hub, tmp_path):
    hub.push(NAME, saved(tmp_path / "model", max_shard_size="150KB"))
    assert_loads_alike(NAME)
    counts = []
    for load in (overspill.load, CAUSAL.from_pretrained):
        hub.requests.clear()
        load(NAME)
        counts.append(len(hub.requests))
    assert 0 < counts[0] <= counts[1]


def test_an_archive_is_not_sent_for_conversion(hub, tmp_path, monkeypatch):
    folder = saved(tmp_path / "model")
    torch.save(CAUSAL.from_pretrained(folder).state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    hub.push(NAME, folder)
    threads = []
    monkeypatch.setattr(transformers.modeling_utils, "Thread", lambda **kw: threads.append(kw))
    with monkeypatch.context() as patch:
        patch.delenv("DISABLE_SAFETENSORS_CONVERSION")
        overspill.load(NAME)
    assert threads == []
    assert_loads_alike(NAME)


def test_an_adapter_and_its_base_each_keep_their_commit(hub, tmp_path):
    pytest.importorskip("peft")
    hub.push(NAME, saved(tmp_path / "base"))
    first, second = (save_adapter(tmp_path / str(seed), NAME, seed=seed) for seed in (1, 2))
    edit(second / "adapter_config.json", lora_alpha=99)
    hub.push("someone/adapter", first, "old")
    hub.push("someone/adapter", first)
    plain, later = CAUSAL.from_pretrained(first), saved(tmp_path / "later", seed=1)

    def push(name):
        hub.push("someone/adapter", second)
        if name == "config.json":
            hub.push(NAME, later)

    hub.after_download = push
    model = overspill.load("someone/adapter", device="cpu", cache_dir=tmp_path / "empty")
    assert_same_model(model, plain)
    assert_loads_alike("someone/adapter")
    assert_loads_alike("someone/adapter", adapter_kwargs={"revision": "old"})


def test_an_adapter_in_a_subfolder(hub, tmp_path):
    pytest.importorskip("peft")
    save_adapter(tmp_path / "run/step-1", saved(tmp_path / "base"))
    hub.push(NAME, tmp_path / "run")
    model = assert_loads_alike(NAME, adapter_kwargs={"subfolder": "step-1"})
    assert model.active_adapters() == ["default"]


def test_an_adapter_on_the_hub_packs_its_base_as_it_records(hub, tmp_path):
    pytest.importorskip("peft")
    folder = save_adapter(tmp_path / "adapter", saved(tmp_path / "base"))
    settings = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    packed = overspill.load(folder, device="cpu", quantization_config=settings).state_dict()
    hub.push(NAME, folder, "floats")
    transformers.BitsAndBytesConfig(**settings).to_json_file(folder / "base_quantization.json")
    hub.push(NAME, folder)
    for revision, is_packed in ("main", True), ("floats", False):
        for is_offline in False, True:
            arguments = {"adapter_kwargs": {"revision": revision}, "local_files_only": is_offline}
            own = overspill.load(NAME, device="cpu", **arguments).state_dict()
            assert all(torch.equal(own[name], packed[name]) for name in packed) == is_packed


def test_refusals_come_before_any_weights(hub, tmp_path):
    hub.push(NAME, folder := saved(tmp_path / "model"))
    edit(folder / "config.json", quantization_config={"quant_method": "gptq", "bits": 4})
    hub.push(NAME, folder, "quantized")
    config = transformers.AutoConfig.from_pretrained(NAME)
    for message, arguments in [
        ("quantization_config", {"revision": "quantized"}),
        ("quantization_config", {"quantization_config": {"load_in_8bit": True}, "config": config}),
        ("no file named model.gguf", {"gguf_file": "model.gguf"}),
        ("ram", {"ram": "1KiB"}),
        ("takes no tp_plan", {"tp_plan": "auto"}),
        ("not a valid git identifier", {"revision": "absent"}),
        ("no weights", {"variant": "absent"}),
    ]:
        with pytest.raises(overspill.Error, match=message):
            overspill.load(NAME, device="cpu", **arguments)
    overspill.load(NAME, random_weights=True)
    assert all(name.endswith(".json") for name in hub.downloads)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("caller", ["load", "generate", "train"])
def test_downloads_show_progress_on_a_terminal(hub, tmp_path, monkeypatch, caller):
    save_with_tokenizer(tmp_path / "model", ["a b"])
    hub.push(NAME, tmp_path / "model")
    (tmp_path / "rows.txt").write_text("a b a b")
    flags = {
        "generate": ["--prompt", "a", "--max-new-tokens", "1"],
        "train": ["--data", f"{tmp_path}/rows.txt", "--out", f"{tmp_path}/out", "--steps", "1"],
    }
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    if caller == "load":
        overspill.load(NAME)
    else:
        assert not app([caller, NAME, "--device", "cpu", *flags[caller]], standalone_mode=False)
    assert "model.safetensors: 100%" in terminal.getvalue()
