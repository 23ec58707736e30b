"""The checkpoint file, against a reader written from docs/formats.md, and when it is damaged."""

import json
import random
import struct
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

import overspill
from overspill._checkpoint import resume as resuming
from support import MasterAdamW, assert_identical_weights, values_of

NAME = "checkpoint.overspill"
RELEASED = Path(__file__).parent / "checkpoints"


def crc32c(data):
    value = 0xFFFFFFFF
    for byte in data:
        value ^= byte
        for _ in range(8):
            value = value >> 1 ^ (0x82F63B78 if value & 1 else 0)
    return value ^ 0xFFFFFFFF


def split(data):
    offset, length = struct.unpack_from("<QQ", data, 16)
    assert offset + length == len(data)
    return data[4096:offset], json.loads(data[offset:])


def join(sections, manifest, version=1, length=None):
    text = manifest if isinstance(manifest, bytes) else json.dumps(manifest).encode()
    fields = version, crc32c(text), 4096 + len(sections), length or len(text)
    header = struct.pack("<8sIIQQ", b"OVSPCKPT", *fields).ljust(4092, b"\0")
    return header + struct.pack("<I", crc32c(header)) + sections + text


def tiny_model():
    model = nn.Linear(3, 2, bias=False, dtype=torch.bfloat16)
    model.weight.data = torch.arange(6.0).view(2, 3).bfloat16()
    return model


def take_steps(model, optimizer, steps):
    for step in steps:
        model.weight.grad = torch.arange(6.0).view(2, 3).sub(step).bfloat16()
        optimizer.step()


def tiny_job(steps=()):
    model = overspill.offload(tiny_model(), device="cpu", ram="1MiB")
    optimizer = overspill.AdamW(model.parameters(), lr=0.1)
    take_steps(model, optimizer, steps)
    return model, optimizer


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    overspill.save(folder, *tiny_job(range(2)), extra={"at": (2, torch.tensor([7]))})
    return (folder / NAME).read_bytes()


def test_the_file_is_as_documented(saved):
    sections, manifest = split(saved)
    assert saved == join(sections, manifest)
    assert all(e["checksum"] == crc32c(saved[e["offset"] :][:4096]) for e in manifest["tensors"])
    entry = manifest["tensors"][manifest["model"]["weight"]]
    values = torch.frombuffer(bytearray(saved[entry["offset"] :][:12]), dtype=torch.bfloat16)
    assert torch.equal(values.view(entry["shape"]), tiny_job(range(2))[0].weight.detach().clone())


@pytest.mark.parametrize("version", [1])
def test_a_checkpoint_of_each_released_version_resumes(version):
    plain = tiny_model()
    reference = MasterAdamW(plain.parameters(), lr=0.1)
    take_steps(plain, reference, range(4))
    model, optimizer = tiny_job()
    optimizer.param_groups[0]["lr"] = 0
    extra = overspill.resume(RELEASED / f"version-{version}", model, optimizer)
    assert extra == {"at": (2, torch.tensor([7]))}
    take_steps(model, optimizer, range(2, 4))
    assert_identical_weights(model, plain)
    moments = [next(iter(o.state.values()))["exp_avg_sq"].clone() for o in (optimizer, reference)]
    torch.testing.assert_close(*moments)


def job_with_8_bits(kind=overspill.AdamW, steps=0, **settings):
    model = nn.ParameterList([torch.zeros(16400, dtype=torch.bfloat16)])
    optimizer = kind(model.parameters(), **settings)
    for step in range(steps):
        model[0].grad = (
            torch.arange(16400.0).sin() * 0.9 ** (torch.arange(16400) % 64) * (1 + step)
        ).bfloat16()
        optimizer.step()
    return model, optimizer


def test_released_8_bit_moments_are_as_documented_and_resume():
    data = (RELEASED / "version-1-int8" / NAME).read_bytes()
    model, optimizer = job_with_8_bits(moments_dtype=torch.int8)
    overspill.resume(RELEASED / "version-1-int8", model, optimizer)
    (ours,), (theirs,) = optimizer.state.values(), job_with_8_bits(MasterAdamW, 2)[1].state.values()
    for key, count in (("exp_avg", 128), ("exp_avg_sq", 256)):
        (entry,) = (e for e in split(data)[1]["tensors"] if e["name"].endswith(f"'{key}']"))
        assert (entry["dtype"], entry["shape"]) == ("uint8", [257, 65])
        rows = torch.tensor(list(data[entry["offset"] :][: 257 * 65]), dtype=torch.int32).view(
            257, 65
        )
        stored, exponent = rows[:, :64], rows[:, 64:]
        code = stored % count
        level = torch.minimum(4 * code, code + 3 * count // 4)
        values = ((exponent << 23) + (level << 19)).view(torch.float32)
        if key == "exp_avg":
            values *= (code > 0) * torch.where(stored < 128, 1, -1)
        assert torch.equal(ours[key].float(), values.flatten()[:16400])
        assert (ours[key].float() - theirs[key]).norm() < 0.04 * theirs[key].norm()


def test_any_flipped_bit_or_cut_is_found_and_changes_nothing(saved, tmp_path):
    model, optimizer = tiny_job(range(1))
    before = values_of(model)
    generator = random.Random(0)
    positions = [*range(32), *range(0, len(saved), 4096), *generator.sample(range(len(saved)), 60)]
    damaged = [saved[:at] for at in (0, 100, 4096, 9000, len(saved) - 1)] + [saved + b" "]
    for at in positions:
        damaged.append(
            saved[:at] + bytes([saved[at] ^ 1 << generator.randrange(8)]) + saved[at + 1 :]
        )
    for data in damaged:
        (tmp_path / NAME).write_bytes(data)
        with pytest.raises(overspill.FormatError, match=NAME):
            overspill.resume(tmp_path, model, optimizer)
    torch.testing.assert_close(values_of(model), before, rtol=0, atol=0)
    take_steps(model, optimizer, [1])
    assert_identical_weights(model, tiny_job(range(2))[0])


def test_damage_found_while_streaming_stops_the_model_until_a_good_resume(
    saved, tmp_path, monkeypatch
):
    monkeypatch.setattr(resuming, "_CHECK_FIRST_BYTES", 0)
    _, manifest = split(saved)
    at = next(e["offset"] for e in manifest["tensors"] if "exp_avg_sq" in e["name"])
    (tmp_path / NAME).write_bytes(saved[:at] + bytes([saved[at] ^ 1]) + saved[at + 1 :])
    model, optimizer = tiny_job(range(1))
    with pytest.raises(overspill.FormatError, match=r"exp_avg_sq.* fails its checksum"):
        overspill.resume(tmp_path, model, optimizer)
    for use in (
        lambda: model(torch.ones(3).bfloat16()),
        optimizer.step,
        lambda: overspill.save(tmp_path / "again", model),
    ):
        with pytest.raises(overspill.Error, match="a resume failed"):
            use()

    (tmp_path / NAME).write_bytes(saved)
    overspill.resume(tmp_path, model, optimizer)
    take_steps(model, optimizer, [2])
    assert_identical_weights(model, tiny_job(range(3))[0])


def test_a_newer_version_and_the_limits_are_refused_by_name(saved, tmp_path):
    sections, manifest = split(saved)
    nested = json.loads("[" * 40 + "]" * 40)
    outside = manifest | {"tensors": [e | {"offset": 2**40} for e in manifest["tensors"]]}
    for data, message in [
        (join(sections, manifest, version=2), "format version 2.*Upgrade"),
        (join(sections, manifest, length=2**50), "longer than the format allows"),
        (join(sections, manifest | {"extra": nested}), "nested more than 32"),
        (join(sections, b"[" * 20_000), "manifest is not valid"),
        (join(sections, outside), "outside its data"),
    ]:
        (tmp_path / NAME).write_bytes(data)
        with pytest.raises(overspill.FormatError, match=message):
            overspill.resume(tmp_path, *tiny_job())


def places_in(value):
    keys = value.keys() if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places_in(value[key])


KINDS = st.sampled_from(
    ["tensor", "array", "dict", "tuple", "float", "bytes", "weight", "bfloat16"]
)
JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-1, 8)
    | st.integers()
    | st.floats()
    | KINDS
    | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KINDS, inner, max_size=2),
    max_leaves=4,
)


@settings(
    max_examples=200, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(place=st.integers(0, 10_000), value=JSON)
def test_a_manifest_with_any_value_replaced_loads_or_is_refused(saved, tmp_path, place, value):
    sections, manifest = split(saved)
    places = list(places_in(manifest))
    owner, key = places[place % len(places)]
    owner[key] = value
    (tmp_path / NAME).write_bytes(join(sections, manifest))
    model, optimizer = tiny_job()
    try:
        overspill.resume(tmp_path, model, optimizer)
    except overspill.FormatError:
        assert_identical_weights(model, tiny_model())
    else:
        assert_identical_weights(model, tiny_job(range(2))[0])
