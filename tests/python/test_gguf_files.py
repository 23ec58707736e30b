"""Finding GGUF files and reading their headers, beside the `gguf` package."""

import os
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
from huggingface_hub import constants

from gguf_support import COMMON, QUANTIZED
from hub_support import serving
from overspill import FormatError
from overspill._files.gguf.choice import choose
from overspill._files.gguf.location import fetch_gguf, find_gguf

NAME = "someone/model-GGUF"
MIX = "F32", "F16", "BF16", *COMMON
SUPPORTED = "F32", "F16", "BF16", *QUANTIZED


def write(path, encodings=MIX, rows=3, metadata=(), alignment=None, **options):
    """Returns its shards. `options` are the writer's."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "llama", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for entry in metadata:
        writer.add_key_value(*entry)
    rng = np.random.default_rng(0)
    for index, encoding in enumerate(encodings):
        kind = gguf.GGMLQuantizationType[encoding]
        values, size = gguf.GGML_QUANT_SIZES[kind]
        data = rng.integers(0, 256, (2, rows, 256 // values * size), np.uint8)
        writer.add_tensor(f"blk.{index}.weight", data, raw_dtype=kind)
    shards = writer.format_shard_names(path)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return [str(shard) for shard in shards]


def assert_has_tensors_of(found, paths):
    expected = [tensor for path in paths for tensor in gguf.GGUFReader(path).tensors]
    assert list(found.tensors) == [tensor.name for tensor in expected]
    for ours, theirs in zip(found.tensors.values(), expected, strict=True):
        assert ours.shape == tuple(theirs.shape[::-1])
        assert ours.encoding == theirs.tensor_type.name
        stored = Path(ours.plane.path).read_bytes()[ours.plane.offset_bytes :]
        assert stored[: theirs.n_bytes] == theirs.data.tobytes()


def replace(path, old, new):
    content = Path(path).read_bytes()
    assert old in content
    Path(path).write_bytes(content.replace(old, new, 1))


@pytest.mark.parametrize("alignment", [None, 8, 4096])
def test_a_header_is_what_gguf_wrote(tmp_path, alignment):
    values = {"UINT8": 255, "INT8": -128, "UINT16": 2**16 - 1, "INT16": -(2**15)}
    values |= {"UINT32": 2**32 - 1, "INT32": -(2**31), "UINT64": 2**64 - 1, "INT64": -(2**63)}
    values |= {"FLOAT32": -0.375, "FLOAT64": 0.1, "BOOL": True, "STRING": "ü\0\n🙂"}
    kinds = gguf.GGUFValueType
    metadata = [(name, value, kinds[name]) for name, value in values.items()]
    metadata += [(f"{n}s", [value] * 2, kinds.ARRAY, kinds[n]) for n, value in values.items()]
    paths = write(tmp_path / "model.gguf", SUPPORTED, metadata=metadata, alignment=alignment)
    found = find_gguf(paths[0])
    assert [repr(found.metadata[key]) for key, *_ in metadata] == [repr(e[1]) for e in metadata]
    assert_has_tensors_of(found, paths)


def test_every_other_type_is_refused_by_its_name(tmp_path):
    for name in sorted({kind.name for kind in gguf.GGMLQuantizationType}.difference(SUPPORTED)):
        (path,) = write(tmp_path / "model.gguf", ["F32", name])
        with pytest.raises(FormatError, match=f"blk.1.weight in .* stored as {name}, ") as caught:
            find_gguf(path)
        assert all(each in str(caught.value) for each in SUPPORTED)


@pytest.mark.parametrize(
    ("cause", "content"),
    [
        ("is empty", b""),
        ("Git LFS pointer", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"),
        ("web page", b"\n<!doctype html><html></html>"),
        ("letters GGUF", bytes(4096)),
        ("GGML format", b"tjgg\3\0\0\0"),
        ("version 1", b"GGUF\1\0\0\0" + bytes(8)),
        ("big-endian", b"GGUF\0\0\0\3" + bytes(16)),
    ],
)
def test_what_is_not_gguf_is_told_apart(tmp_path, cause, content):
    (tmp_path / "model.gguf").write_bytes(content)
    with pytest.raises(FormatError, match=cause):
        find_gguf(str(tmp_path / "model.gguf"))


def test_only_the_tokenizer_needs_valid_text(tmp_path):
    kinds = gguf.GGUFValueType
    metadata = [("general.name", "café", kinds.STRING)]
    metadata += [("tokenizer.ggml.tokens", ["a", "über"], kinds.ARRAY)]
    (path,) = write(tmp_path / "model.gguf", metadata=metadata)
    replace(path, "café".encode(), b"cafe\xc3")
    assert find_gguf(path).metadata["general.name"] == "cafe\ufffd"
    replace(path, "über".encode(), b"\xffuber")
    with pytest.raises(FormatError, match=r"string 1 of tokenizer\.ggml\.tokens .* not UTF-8"):
        find_gguf(path)


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_any_shard_or_their_folder_gives_the_model(tmp_path, small_first_shard):
    paths = write(tmp_path / "m.gguf", split_max_tensors=3, small_first_shard=small_first_shard)
    for source in (*paths, str(tmp_path)):
        found = find_gguf(source)
        assert found.paths == tuple(paths)
        assert found.metadata["general.architecture"] == "llama"
        assert_has_tensors_of(found, paths)


def of_another_model(paths):
    others = write(Path(paths[0]).with_name("other.gguf"), ["F32"] * 8, split_max_tensors=3)
    shutil.copy(others[1], paths[1])


SHARD_FAULTS = {
    "cannot find .*00002-of-00003": lambda paths: os.remove(paths[1]),
    "00003-of-00003.* ends before blk.6": lambda paths: os.truncate(paths[2], 300),
    "split.no is 2 in .*00002-of": lambda paths: shutil.copy(paths[2], paths[1]),
    "split.no is 1 in .*00001-of": lambda paths: shutil.copy(paths[1], paths[0]),
    "split.tensors.count is 8 in .*00002-of": of_another_model,
    "blk.0.weight is in both": lambda paths: replace(paths[1], b"blk.3", b"blk.0"),
    "goes on for": lambda paths: os.truncate(paths[1], 100_000),
}


@pytest.mark.parametrize("cause", SHARD_FAULTS)
def test_shards_must_belong_together(tmp_path, cause):
    paths = write(tmp_path / "m.gguf", split_max_tensors=3)
    SHARD_FAULTS[cause](paths)
    with pytest.raises(FormatError, match=cause):
        find_gguf(paths[0])


def test_a_renamed_shard_is_not_taken_for_the_model(tmp_path):
    paths = write(tmp_path / "m.gguf", split_max_tensors=3)
    with pytest.raises(FormatError, match="one of 3 shards"):
        find_gguf(shutil.move(paths[0], str(tmp_path / "m.gguf")))


FILES = [
    "._M-Q4_K_M.gguf",
    "BF16/M-BF16-00001-of-00002.gguf",
    "BF16/M-BF16-00002-of-00002.gguf",
    "M-Q4_K_M.gguf",
    "M-Q6_K_L.gguf",
    "M-UD-Q4_K_M.gguf",
    "M.Q6_K.gguf",
    "README.md",
    "m-q8_0-00001-of-00002.gguf",
    "m-q8_0-00002-of-00002.gguf",
    "m-q8_0.gguf",
    "mmproj-F16.gguf",
    "a-mxfp4.gguf",
    "b-mxfp4.gguf",
]


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        (None, "M-Q4_K_M.gguf"),
        ("q4_k_m", "M-Q4_K_M.gguf"),
        ("UD-Q4_K_M", "M-UD-Q4_K_M.gguf"),
        ("Q6_K", "M.Q6_K.gguf"),
        ("Q8_0", "m-q8_0.gguf"),
        ("bf16", "BF16/M-BF16-00001-of-00002.gguf"),
        ("b-mxfp4.gguf", "b-mxfp4.gguf"),
    ],
)
def test_a_tag_is_a_whole_word_of_a_name(tag, file):
    assert choose(NAME, FILES, tag, "Q4_K_M") == file


@pytest.mark.parametrize(
    ("tag", "cause"),
    [
        ("F16", r"no F16 file.*M\.Q6_K\.gguf"),
        ("Q4_K", "no Q4_K file"),
        ("MXFP4", r"several MXFP4 files.*: a-mxfp4\.gguf, b-mxfp4\.gguf$"),
    ],
)
def test_a_tag_that_fits_no_one_file_lists_the_choices(tag, cause):
    with pytest.raises(FormatError, match=cause):
        choose(NAME, FILES, tag)


def test_a_folder_stands_for_gguf_only_if_it_has_no_other_weights(tmp_path):
    folder = tmp_path / "a [b]:c"
    paths = write(folder / "Q8_0" / "m-Q8_0.gguf")
    assert find_gguf(str(folder)).paths == tuple(paths)
    write(folder / "other-Q4_K_M.gguf")
    with pytest.raises(FormatError, match="several GGUF models"):
        find_gguf(str(folder))
    (folder / "model.safetensors").touch()
    assert find_gguf(str(folder)) is None
    assert find_gguf(f"{folder}:Q8_0").paths == tuple(paths)
    assert find_gguf(str(folder), "m-Q8_0.gguf", subfolder="Q8_0").paths == tuple(paths)
    blob = shutil.copy(paths[0], str(folder / "sha256-0123"))
    assert_has_tensors_of(find_gguf(blob), paths)
    with pytest.raises(FormatError, match=r"cannot find the GGUF file .*absent\.gguf"):
        find_gguf(str(folder / "absent.gguf"))


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path / "home") as hub:
        yield hub


@pytest.fixture
def shards(hub, tmp_path):
    """Of the Q4_K_M in a repository that has two other models too."""
    folder = tmp_path / "repository"
    write(folder / "m-IQ3_M.gguf", ["IQ3_S"], rows=4000)
    write(folder / "m Q8_0.gguf", ["Q8_0"])
    (folder / "config.json").write_text("{}")
    # The header takes several requests.
    metadata = [("general.description", "a" * 300_000, gguf.GGUFValueType.STRING)]
    shards = write(
        folder / "Q4_K_M/m-Q4_K_M.gguf", rows=2000, metadata=metadata, split_max_tensors=4
    )
    hub.push(NAME, folder)
    return shards


def test_the_hub_gives_headers_first_and_then_only_the_chosen_model(hub, shards, monkeypatch):
    found = find_gguf(NAME)
    assert len(found.tensors) == len(MIX)
    assert not hub.downloads
    assert hub.range_bytes < sum(map(os.path.getsize, shards)) / 10
    fetched = fetch_gguf(found)
    assert_has_tensors_of(fetched, shards)
    weights = [name for name in hub.downloads if name != "config.json"]
    assert weights == [f"Q4_K_M/{Path(shard).name}" for shard in shards]

    hub.range_bytes, hub.downloads = 0, []
    assert fetch_gguf(find_gguf(f"{NAME}:q4_k_m")).paths == fetched.paths
    assert find_gguf(f"{NAME}:latest").paths == fetched.paths
    assert not (hub.downloads or hub.range_bytes)
    hub.requests.clear()
    assert find_gguf(NAME, local_files_only=True).paths == fetched.paths
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_gguf(NAME, weights[1]).paths == fetched.paths
    with pytest.raises(FormatError, match=r"cached copy of .* has no Q8_0 file"):
        find_gguf(f"{NAME}:Q8_0")
    assert not hub.requests


def test_the_cache_serves_when_the_hub_does_not(hub, shards):
    paths = fetch_gguf(find_gguf(NAME, "m Q8_0.gguf")).paths
    hub.revisions.clear()
    assert find_gguf(f"{NAME}:Q8_0").paths == paths


def test_the_hub_refuses_before_any_download(hub, shards):
    with pytest.raises(FormatError, match="stored as IQ3_S"):
        find_gguf(f"{NAME}:IQ3_M")
    with pytest.raises(FormatError, match=r"no file named m\.gguf.*m-IQ3_M\.gguf"):
        find_gguf(NAME, "m.gguf")
    with pytest.raises(FormatError, match="cannot load the model someone/else"):
        find_gguf("someone/else:Q8_0")
    for address in f"https://huggingface.co/{NAME}/blob/main/m.gguf", f"hf.co/{NAME}:Q8_0":
        with pytest.raises(FormatError, match="is a web address"):
            find_gguf(address)
    del hub.revisions[NAME]["main"][1][f"Q4_K_M/{Path(shards[1]).name}"]
    with pytest.raises(FormatError, match=r"cannot find .*00002-of-00002"):
        find_gguf(NAME)
    assert not hub.downloads


def test_the_weights_are_of_the_commit_that_the_header_was(hub, shards, tmp_path):
    hub.tokens[NAME], hub.serves_ranges = "secret", False
    found = find_gguf(NAME, token="secret", cache_dir=tmp_path / "cache")
    write(tmp_path / "later/Q4_K_M/m-Q4_K_M.gguf", split_max_tensors=4)
    hub.push(NAME, tmp_path / "later")
    fetched = fetch_gguf(found)
    assert fetched.paths[0].startswith(str(tmp_path / "cache"))
    assert_has_tensors_of(fetched, shards)
    assert found.metadata == fetched.metadata


def test_a_repository_with_other_weights_is_not_gguf(hub, shards, tmp_path):
    (tmp_path / "repository/model.safetensors").touch()
    hub.push(NAME, tmp_path / "repository")
    assert find_gguf(NAME) is None
    assert find_gguf("someone/else") is None
    assert len(find_gguf(f"{NAME}:Q4_K_M").tensors) == len(MIX)
