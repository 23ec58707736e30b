"""Writing and reading packs."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import cli_support
from overspill import BudgetError, FormatError, StorageError, _native
from overspill._base.saves import replace_file
from overspill._files.model.checkpoint import find_tensors
from overspill._files.pack import check_source, files, is_pack, manifest, read_pack
from overspill._files.pack.feed_forward import FeedForward, relu_layers, why_not_sparse
from overspill._files.pack.layout import MANIFEST_NAME, SOURCE_NAME, WINDOWS, LayerShape
from overspill._jobs.pack import writing
from overspill._jobs.pack.samples import Calibration
from overspill._jobs.pack.text import read_samples
from pack_support import KINDS, pack_of, predictor_of, random_samples, relu_model, values_at
from support import llama

STORED = Path(__file__).parent / "packs"
PROSE = [f"Door {i} is on floor {i * 7 % 31}, and it is {'very ' * (i % 5)}red." for i in range(40)]


def assert_holds_the_weights(pack, model):
    assert [layer.paths for layer in pack.layers] == relu_layers(model)
    for layer in pack.layers:
        vectors = [model.get_submodule(path).weight for path in (layer.first, layer.up) if path]
        vectors.append(model.get_submodule(layer.down).weight.T)
        expected = torch.stack(vectors, 1).detach().to(pack.dtype)
        assert expected.shape == (layer.neurons, layer.vectors, layer.width)
        assert layer.offset_bytes % 4096 == 0
        for neuron, record in enumerate(expected):
            offset = layer.offset_bytes + neuron * layer.stride_bytes
            stored = values_at(pack.records_path, offset, record.numel(), pack.dtype)
            assert torch.equal(stored, record.flatten())
            sums = [_native.checksum(vector.view(torch.uint8).numpy(), 0) for vector in record]
            assert layer.checksums[neuron].tolist() == sums


@torch.no_grad()
def inputs_and_levels(model, layer, samples):
    """With each sample run alone."""
    seen = []
    first = model.get_submodule(layer.first)
    with first.register_forward_hook(lambda _, x, y: seen.append((x[0].squeeze(0), y.squeeze(0)))):
        for tokens, source in samples:
            if source is None:
                model(torch.tensor([tokens]))
            else:
                model(torch.tensor([source]), decoder_input_ids=torch.tensor([tokens]))
    return map(torch.cat, zip(*seen, strict=True))


def contents_of(pack):
    figures = [(layer.rank, layer.recall, layer.checksums.tolist()) for layer in pack.layers]
    return figures, Path(pack.records_path).read_bytes(), Path(pack.predictors_path).read_bytes()


def entries_of(folder):
    return find_tensors(str(folder), None, None)


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED / "version-1", tmp_path / "copy")


def test_checksums_are_crc32c():
    digits = np.frombuffer(b"123456789", np.uint8)
    assert _native.checksum(digits[4:], _native.checksum(digits[:4], 0)) == 0xE3069283
    assert _native.row_checksums(np.stack([digits, digits])) == [0xE3069283] * 2


def test_layers_are_found_on_a_skeleton():
    with torch.device("meta"):
        found = {kind: relu_layers(relu_model(kind, layers=1)) for kind in KINDS}
        silu = llama(layers=1)
        gelu = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1))
        encoder = transformers.T5EncoderModel(relu_model("t5").config)
    opt, mlp, t5 = "model.decoder.layers.0", "model.layers.0.mlp", "decoder.block.0.layer.2"
    t5 += ".DenseReluDense"
    assert found == {
        "opt": [FeedForward(opt, f"{opt}.fc1", None, f"{opt}.fc2")],
        "llama": [FeedForward(mlp, f"{mlp}.gate_proj", f"{mlp}.up_proj", f"{mlp}.down_proj")],
        "t5": [FeedForward(t5, f"{t5}.wi", None, f"{t5}.wo")],
        "gated t5": [FeedForward(t5, f"{t5}.wi_0", f"{t5}.wi_1", f"{t5}.wo")],
    }
    for model, cause in ((silu, "SiLU"), (gelu, "gelu"), (encoder, "does not generate")):
        assert relu_layers(model) == []
        assert cause in why_not_sparse(model)


@pytest.mark.parametrize("kind", KINDS)
def test_records_and_figures_match_the_plain_model(kind, tight, tmp_path):
    model = relu_model(kind)
    pack = pack_of(model, tmp_path, tight, recall=0.9)
    assert_holds_the_weights(pack, model)
    calibration = Calibration(random_samples(model))
    samples = [sample for batch in calibration.batches for sample in batch]
    test = slice(calibration.splits.test.start, None)
    for layer in pack.layers:
        inputs, levels = inputs_and_levels(model, layer, samples)
        a, b, c = predictor_of(layer)
        fires, chosen = levels[test] > 0, inputs[test] @ a.T @ b.T + c > 0
        recent = [
            torch.stack([fires[max(0, t - window + 1) : t + 1].any(0) for t in range(len(fires))])
            for window in WINDOWS
        ]
        truth = fires, chosen, chosen[fires], chosen[~fires], *recent
        figures = layer.active_fraction, layer.predicted_fraction, layer.recall
        figures += layer.false_positive_rate, *layer.window_fractions
        assert figures == pytest.approx([each.float().mean().item() for each in truth], abs=2e-3)
        assert layer.recall == pytest.approx(0.9, abs=0.04)
        assert layer.false_positive_rate < 0.75  # Guessing would give the recall.


def test_a_low_rank_layer_is_predicted_almost_exactly(tmp_path):
    model = relu_model("opt", layers=1)
    first = model.model.decoder.layers[0].fc1
    first.weight.data = torch.randn(96, 4) @ torch.randn(4, 32) * 0.01
    # An offset in the inputs, which the predictor has to fold in.
    model.model.decoder.layers[0].final_layer_norm.bias.data.normal_()
    (layer,) = pack_of(model, tmp_path, recall=0.98).layers
    inputs, levels = inputs_and_levels(model, layer, random_samples(model, seed=1))
    a, b, c = predictor_of(layer)
    chosen = inputs @ a.T @ b.T + c > 0
    assert chosen[levels > 0].float().mean() > 0.96
    assert chosen[levels <= 0].float().mean() < 0.03


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_padded_records_of_16_bits_in_several_parts(dtype, tight, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "CHUNK_BYTES", 5 * 4096)
    monkeypatch.setattr(writing.predictor, "training_bytes", lambda _: 0)
    model = relu_model("gated t5", width=520, neurons=24, layers=1, vocabulary=32)
    pack = pack_of(model, tmp_path, tight, dtype=dtype)
    assert (pack.dtype, pack.layers[0].stride_bytes) == (dtype, 4096)
    assert_holds_the_weights(pack, model)


def test_a_stride_wastes_at_most_a_quarter():
    dtypes = torch.float32, torch.bfloat16
    strides = [LayerShape(1, width, 2, *dtypes).stride_bytes for width in (383, 384, 513, 768)]
    assert strides == [3064, 4096, 4104, 8192]


def test_other_arithmetic_is_refused(tmp_path, monkeypatch):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) ** 2 * self.up_proj(x))

    monkeypatch.setattr(transformers.models.llama.modeling_llama.LlamaMLP, "forward", forward)
    with pytest.raises(FormatError, match=r"layers\.0\.mlp does not compute"):
        pack_of(relu_model("llama"), tmp_path)
    assert not is_pack(tmp_path / "pack")


def test_too_small_a_budget_names_one_that_works(tmp_path):
    model = relu_model("opt", width=256, layers=1)
    with pytest.raises(BudgetError, match="at least 3MiB"):
        pack_of(model, tmp_path, {"device": "cpu", "ram": "1MiB"})
    assert not (tmp_path / "pack").exists()
    budgets = {"device": "cpu", "ram": "3MiB", "disk": tmp_path}
    assert_holds_the_weights(pack_of(model, tmp_path, budgets), model)


def test_a_16_bit_model_is_not_held_to_the_budget_of_32(tmp_path):
    needs = []
    for dtype in (torch.bfloat16, torch.float32):
        model = relu_model("opt", width=256, neurons=4096, layers=1).to(dtype)
        with pytest.raises(BudgetError, match="predictor needs") as refusal:
            pack_of(model, tmp_path / str(dtype), {"device": "cpu", "ram": "1MiB"})
        needs.append(int(re.search(r"at least (\d+)MiB", str(refusal.value))[1]))
    assert needs[0] < needs[1]


def test_activations_that_were_damaged_while_packing_are_not_trained_on(tmp_path):
    def track(stage, left):
        if stage == "Training predictors":
            (path,) = tmp_path.glob("pack/*/inputs-1.bin")
            path.write_bytes(bytes(path.stat().st_size))
        yield from left

    model = relu_model("opt")
    with pytest.raises(FormatError, match=r"inputs-1\.bin fails its checksum"):
        pack_of(model, tmp_path, track=track)
    assert_holds_the_weights(pack_of(model, tmp_path), model)


def stop_after_one_predictor(model, folder, **options):
    def track(stage, left):
        for step in left:
            if (stage, step) == ("Training predictors", 1):
                raise KeyboardInterrupt
            yield step

    with pytest.raises(KeyboardInterrupt):
        pack_of(model, folder, track=track, **options)


@pytest.mark.parametrize("name", ["*/inputs-1", "records-*", "checksums-*", "predictors-*"])
def test_packing_starts_afresh_if_its_work_was_deleted(name, tmp_path):
    model = relu_model("opt")
    stop_after_one_predictor(model, tmp_path)
    (path,) = tmp_path.glob(f"pack/{name}.bin")
    path.unlink()
    assert_holds_the_weights(pack_of(model, tmp_path), model)


@pytest.mark.parametrize("name", ["records", "checksums", "predictors"])
def test_damage_to_finished_work_does_not_replace_a_good_pack(name, tmp_path):
    model = relu_model("opt")
    earlier = contents_of(pack_of(model, tmp_path))
    (live,) = tmp_path.glob(f"pack/{name}-*.bin")
    stop_after_one_predictor(model, tmp_path, recall=0.8)
    (path,) = set(tmp_path.glob(f"pack/{name}-*.bin")) - {live}
    first, *rest = path.read_bytes()
    path.write_bytes(bytes([first ^ 1, *rest]))
    with pytest.raises(FormatError, match=path.name):
        pack_of(model, tmp_path, recall=0.8)
    assert contents_of(read_pack(tmp_path / "pack")) == earlier
    assert contents_of(pack_of(model, tmp_path, recall=0.8)) != earlier


def test_an_interrupted_pack_goes_on_and_loses_nothing(tmp_path, monkeypatch):
    model = relu_model("opt")
    whole = contents_of(pack_of(model, tmp_path, recall=0.8))
    earlier = contents_of(pack_of(model, tmp_path, recall=0.9))
    assert earlier != whole
    steps, synced = [], []

    def track(stage, left):
        for step in left:
            yield step
            steps.append((stage, step))

    def fail_at_every_third_note(target, contents):
        """The step's data is then written, and is not known to be."""
        if target.name == "progress.json":
            synced.append(target)
            if len(synced) % 3 == 0:
                raise StorageError("No space left on device")
        replace_file(target, contents)

    monkeypatch.setattr("overspill._jobs.pack.folder.replace_file", fail_at_every_third_note)
    for failures in range(20):  # noqa: B007
        try:
            pack = pack_of(model, tmp_path, recall=0.8, track=track)
            break
        except StorageError as error:
            assert "No space left" in str(error)
            assert contents_of(read_pack(tmp_path / "pack")) == earlier
    *made, first_check, second_check = steps
    assert failures + 1 == len(made) == len(set(made)) > 6
    assert [first_check, second_check] == [("Checking records", 0), ("Checking records", 1)]
    assert contents_of(pack) == whole
    assert len(list((tmp_path / "pack").iterdir())) == 7  # Nothing is left over.


def test_an_unfinished_pack_is_not_taken_for_a_whole_one(tmp_path, monkeypatch):
    model = relu_model("opt", layers=1)

    def die_at_the_commit(target, contents):
        if target.name == MANIFEST_NAME:
            raise KeyboardInterrupt
        replace_file(target, contents)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("overspill._jobs.pack.folder.replace_file", die_at_the_commit)
        pack_of(model, tmp_path)
    assert is_pack(tmp_path / "pack") and not is_pack(tmp_path / "model")
    with pytest.raises(FormatError, match="unfinished"):
        read_pack(tmp_path / "pack")
    left = []

    def track(stage, steps):
        left.extend((stage, step) for step in steps)
        return iter(steps)

    assert_holds_the_weights(pack_of(model, tmp_path, track=track), model)
    assert left == [("Checking records", 0)]


def test_a_model_or_another_pack_is_not_written_over(stored):
    model = relu_model("opt", layers=1)
    model.save_pretrained(stored / "other")
    before = {path: path.read_bytes() for path in stored.glob("*/*")}
    for out, cause in (("other", "holds a model"), ("pack", "is not this model's config.json")):
        with pytest.raises(StorageError, match=cause):
            writing.write_pack(stored / "other", random_samples(model), stored / out)
    assert {path: path.read_bytes() for path in stored.glob("*/*")} == before


@pytest.mark.parametrize("version", ["version-1", "version-2"])
def test_a_stored_pack_opens(version):
    pack = read_pack(STORED / version / "pack")
    check_source(pack, entries_of(pack.source))
    model = cli_support.load(pack.source)
    assert_holds_the_weights(pack, model)
    (layer,) = pack.layers
    inputs, levels = inputs_and_levels(model, layer, random_samples(model, 8, seed=1))
    a, b, c = predictor_of(layer)
    chosen = inputs @ a.T @ b.T + c > 0
    assert chosen[levels > 0].float().mean() > 0.85 > chosen[levels <= 0].float().mean()


def test_damage_to_any_file_is_refused_by_name(stored):
    generator = np.random.default_rng(0)
    expected = contents_of(read_pack(stored / "pack"))
    for path in sorted((stored / "pack").iterdir()):
        sound = path.read_bytes()
        spoiled = [None, b"", sound[: len(sound) // 2], sound + b"x"]
        if not path.name.startswith("records") and path.name != SOURCE_NAME:
            for at in generator.integers(len(sound), size=40):
                spoiled.append(sound[:at] + bytes([sound[at] ^ 4]) + sound[at + 1 :])
        for data in spoiled:
            path.unlink() if data is None else path.write_bytes(data)
            with pytest.raises(FormatError, match=path.name):
                read_pack(stored / "pack")
        path.write_bytes(sound)
    assert contents_of(read_pack(stored / "pack")) == expected


def test_a_manifest_with_a_right_checksum_is_still_checked(stored):
    path = stored / "pack" / MANIFEST_NAME
    sound = manifest.read(path)
    (layer,) = sound.layers
    changes = [{"tag": "../x"}, {"dtype": "load"}, {"layers": []}, {"layers": [layer, layer]}]
    changes += [{"predictor_dtype": "int8"}, {"dtype": "float16", "predictor_dtype": "float32"}]
    changes += [{"copies": sound.copies | {"../model/config.json": 0}}, {"weights": None}]
    wrong = [{"rank": 0}, {"neurons": "9"}, {"width": 2**70}, {"width": True}, {"paths": []}]
    wrong.append({"quality": layer.quality._replace(recall=float("nan"))})
    for change in changes + [{"layers": [layer._replace(**each)]} for each in wrong]:
        path.write_bytes(manifest.encode(sound._replace(**change)))
        with pytest.raises(FormatError, match="is damaged"):
            read_pack(stored / "pack")
    path.write_text(json.dumps(json.loads(manifest.encode(sound)) | {"version": 3}))
    with pytest.raises(FormatError, match=r"version 3.*Upgrade"):
        read_pack(stored / "pack")


def test_a_pack_is_tied_to_its_weights_and_not_to_their_files(tmp_path, monkeypatch):
    model = relu_model("opt", layers=1)
    pack = pack_of(model, tmp_path)
    with monkeypatch.context() as patch:
        patch.delattr(files, "checksum_of_range")  # Untouched files are not read.
        check_source(pack, entries_of(pack.source))

    weights = tmp_path / "model" / "model.safetensors"
    status, data = weights.stat(), weights.read_bytes()
    weights.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(FormatError, match=r"other weights: model\.\S+ in .* differs"):
        check_source(pack, entries_of(pack.source))

    shutil.rmtree(tmp_path / "model")
    with pytest.raises(FormatError, match=f'set "source" in .*{SOURCE_NAME}'):
        read_pack(pack.folder)
    model.save_pretrained(tmp_path / "moved", max_shard_size="20KB")
    (tmp_path / "pack" / SOURCE_NAME).write_text('{"source": "../moved"}', encoding="utf-8-sig")
    entries = entries_of(read_pack(pack.folder).source)
    check_source(pack, entries)
    entries.popitem()
    with pytest.raises(FormatError, match="is missing"):
        check_source(pack, entries)


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [{"text": text} for text in PROSE[:20]]
    rows += [{"prompt": "Where is it?", "completion": text} for text in PROSE[20:]]
    cli_support.write_lines("text.jsonl", rows)


def pack_command(*flags):
    flags = cli_support.over(["--calibrate=text.jsonl", "--out=out"], flags)
    return cli_support.overspill("pack", "model", *flags)


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_the_command(kind, workplace, tight):
    model = relu_model(kind)
    cli_support.save_chat_model(model=model)
    flags = "--json", "--tokens=1000", "--recall=0.8", *cli_support.flags_of(tight)
    result = cli_support.result_of(pack_command(*flags))
    pack = read_pack("out")
    assert_holds_the_weights(pack, model)
    assert result["tokens"] == 1000
    assert result["predictor_recall"] == pytest.approx(0.8, abs=0.06)
    active = np.mean([layer.active_fraction for layer in pack.layers])
    assert result["active_fraction"] == pytest.approx(active)
    copied = transformers.AutoTokenizer.from_pretrained("out")
    assert copied.chat_template == cli_support.CHATML
    assert copied.encode(PROSE[0]) == cli_support.chat_tokenizer().encode(PROSE[0])


def test_the_closing_report_is_text(workplace):
    cli_support.save_chat_model(model=relu_model("llama"))
    assert r"out\x1b[2J" in pack_command("--tokens=1000", "--out=out\x1b[2J").stdout


def test_a_decoder_is_given_answers_continuations_and_blanks(workplace):
    tokenizer, config = cli_support.chat_tokenizer(None), relu_model("t5").config
    tokenizer.add_tokens([f"<extra_id_{index}>" for index in range(20)])
    tokenizer.save_pretrained("model")
    samples = read_samples("model", config, [Path("text.jsonl")], cli_support.USUAL_FIELDS, 10_000)
    assert all(sample.tokens[0] == 0 == sample.source[-1] for sample in samples)
    texts = [(tokenizer.decode(s.source[:-1]), tokenizer.decode(s.tokens[1:])) for s in samples]
    assert all(texts[0]) and "".join(texts[0]) == PROSE[0]
    assert texts[20] == ("Where is it?", PROSE[20])
    filled, answers = texts[1]
    assert "<extra_id_0>" in filled
    for answer in answers.split("<extra_id_")[1:]:
        index, _, text = answer.partition(">")
        filled = filled.replace(f"<extra_id_{index}>", text)
    assert filled == PROSE[1]


def test_mistakes_exit_with_a_message(workplace):
    def refusal(*flags):
        run = pack_command(*flags)
        assert (run.exit_code, run.stdout, os.path.exists("out")) == (2, "", False)
        return run.stderr

    cli_support.save_chat_model()
    assert "SiLU" in refusal() and "streams it densely" in refusal()
    model = relu_model("opt", layers=1)
    cli_support.save_chat_model(model=model)
    assert "--recall" in refusal("--recall=1") and "--recall" in refusal("--recall=nan")
    assert "absent.txt" in refusal("--calibrate=absent.txt")
    Path("short.txt").write_text("Door")
    assert "short.txt has too little text" in refusal("--calibrate=short.txt")
    model.model.decoder.layers[0].fc1.weight.data[0, 0] = torch.nan
    cli_support.save_chat_model(model=model)
    assert "not finite" in refusal()
