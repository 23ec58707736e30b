"""A save leaves the old whole or the new whole."""

import os
import shutil
import sys
from unittest import mock

import peft
import pytest
import torch
import transformers

import overspill
from support import llama

_watchers = []
sys.addaudithook(lambda event, arguments: _watchers and _watchers[0](event, arguments))


def save_as(value, model, save):
    """Marks the weights and both configs with `value`."""
    model.config.mark = model.generation_config.max_length = value
    for parameter in model.parameters():
        parameter.data.fill_(value)
    save()


def marks_in(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    weights = {int(parameter.detach().mean()) for parameter in model.parameters()}
    return {model.config.mark, model.generation_config.max_length, *weights}


def copies_at_each_file_operation(folder, work):
    """What a kill would leave before each. The engine's own calls are tested in C++."""
    copies = []

    def copy(*_):
        copies.append(folder.with_name(f"killed-{len(copies)}"))
        _watchers.clear()
        shutil.copytree(folder, copies[-1], symlinks=True)
        _watchers.append(watch)

    def watch(event, arguments):
        if event in ("open", "os.rename", "os.remove") and str(folder) in str(arguments[0]):
            copy()

    def write_shard(*args, stock=transformers.modeling_utils.safe_save_file, **kwargs):
        copy(), stock(*args, **kwargs), copy()

    _watchers.append(watch)
    try:
        with mock.patch("transformers.modeling_utils.safe_save_file", write_shard):
            work()
    finally:
        _watchers.clear()
    return copies


@pytest.mark.parametrize("sizes", [("1GB", "100KB"), ("100KB", "1GB"), ("100KB", "100KB")])
def test_a_kill_at_each_file_operation_of_save_pretrained(tmp_path, sizes):
    model, out = overspill.offload(llama(layers=1), ram="640KiB", device="cpu"), tmp_path / "out"
    save_as(21, model, lambda: model.save_pretrained(out, max_shard_size=sizes[0]))
    (out / "notes.txt").write_text("mine")
    again = lambda: model.save_pretrained(out, max_shard_size=sizes[1])  # noqa: E731
    copies = copies_at_each_file_operation(out, lambda: save_as(22, model, again))
    assert len(copies) > 3
    assert all(marks_in(folder) in ({21}, {22}) for folder in copies)
    assert marks_in(out) == {22}
    model.save_pretrained(tmp_path / "fresh", max_shard_size=sizes[1])
    assert set(os.listdir(out)) == {"notes.txt", *os.listdir(tmp_path / "fresh")}


@pytest.mark.usefixtures("fresh_accelerate")
def test_the_trainers_save_takes_in_what_it_writes_beside_the_model(tmp_path):
    model, out = overspill.offload(llama(layers=1), device="cpu"), tmp_path / "out"
    trainer = overspill.Trainer(model, transformers.TrainingArguments(out, use_cpu=True))
    save_as(21, model, trainer.save_model)
    with mock.patch("torch.save", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        save_as(22, model, trainer.save_model)
    assert marks_in(out) == {21}


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def with_lora(model):
    alpha = model.config.mark
    return peft.get_peft_model(model, peft.LoraConfig(lora_alpha=alpha, init_lora_weights=False))


def offload(model):
    return overspill.offload(model, device="cpu")


class Subclass(transformers.LlamaForCausalLM):
    def save_pretrained(self, save_directory, **kwargs):
        super().save_pretrained(save_directory, **kwargs)


SAVERS = {
    "an adapter on it": lambda model: with_lora(offload(model)),
    "an adapter in it": lambda model: offload(with_lora(model)),
    "merged": lambda model: offload(with_lora(model)).merge_and_unload(),
    "a part": lambda model: offload(model).model,
    "in a wrapper": lambda model: offload(torch.nn.Sequential(model))[0],
    "compiled": lambda model: offload(torch.compile(model, backend="eager")),
    "a subclass": lambda model: offload(Subclass(model.config)),
}


@pytest.mark.parametrize("kind", SAVERS)
def test_a_kill_in_the_save_of_a_part_or_a_wrapper(tmp_path, kind):
    def saver(mark):
        model = llama(layers=1)
        model.config.mark = mark
        return SAVERS[kind](model)

    first, second, out = saver(21), saver(22), tmp_path / "out"
    out.mkdir()
    (out / "README.md").write_text("My own words")
    first.save_pretrained(save_directory=out)
    old = files_in(out)
    with torch.no_grad():
        for parameter in second.parameters():
            parameter.add_(1)
    copies = copies_at_each_file_operation(out, lambda: second.save_pretrained(out))
    new = files_in(out)
    assert sum(old[name] != new[name] for name in old) >= 2 and b"My own" in new["README.md"]
    assert copies and all(files_in(folder) in (old, new) for folder in copies)


def test_an_adapter_in_the_other_format_does_not_outlast_its_config(tmp_path):
    model = peft.get_peft_model(offload(llama(layers=1)), peft.LoraConfig())
    model.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path, safe_serialization=False)
    assert [path.name for path in tmp_path.glob("adapter_model*")] == ["adapter_model.bin"]


def test_a_process_that_writes_nothing_and_another_variant_leave_the_save(tmp_path):
    model = overspill.offload(llama(layers=1), device="cpu")
    save_as(21, model, lambda: model.save_pretrained(tmp_path))
    before = set(os.listdir(tmp_path))
    model.save_pretrained(tmp_path, is_main_process=False)
    model.save_pretrained(tmp_path, variant="other")
    assert set(os.listdir(tmp_path)) == {*before, "model.other.safetensors"}


def test_saving_into_the_working_directory(tmp_path, monkeypatch):
    model = overspill.offload(llama(layers=1), device="cpu")
    monkeypatch.chdir(tmp_path)
    for value in (21, 22):
        save_as(value, model, lambda: model.save_pretrained("."))
    assert marks_in(".") == {22}


def test_a_push_that_fails_keeps_the_save_and_names_its_folder(tmp_path):
    model, out = overspill.offload(llama(layers=1), device="cpu"), tmp_path / "my-model"
    api = mock.Mock(**{"create_repo.return_value.repo_id": "someone/my-model"})
    with (
        mock.patch("huggingface_hub.HfApi.create_repo", api.create_repo),
        mock.patch("transformers.modeling_utils.create_repo", api.create_repo, create=True),
        mock.patch("transformers.modeling_utils.create_and_tag_model_card"),
        mock.patch.object(type(model), "_upload_modified_files", side_effect=OSError) as upload,
        pytest.raises(OSError),
    ):
        save_as(21, model, lambda: model.save_pretrained(out, push_to_hub=True))
    assert api.create_repo.call_args.args[0] == "my-model"
    assert upload.call_args.args[:2] == (str(out), "someone/my-model")
    assert marks_in(out) == {21}


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs a tmpfs")
def test_copies_for_torch_save_never_go_to_a_default_folder_in_ram(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", in_ram := f"/dev/shm/{tmp_path.name}-{os.getpid()}")
    model = overspill.offload(torch.nn.Linear(256, 256), device="cpu")
    optimizer = overspill.AdamW(model.parameters())
    model.weight.square().sum().backward()
    optimizer.step()
    try:
        moment = optimizer.state[model.weight]["exp_avg"]
        address = f"{moment.untyped_storage().data_ptr():x}-"
    finally:
        shutil.rmtree(in_ram, ignore_errors=True)
    with open("/proc/self/maps") as maps:
        (mapping,) = [line for line in maps if line.startswith(address)]
    assert "(deleted)" in mapping and "/dev/shm" not in mapping
