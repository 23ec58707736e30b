"""Each encoding decodes to its oracle's bits, and multiplies as those values do."""

import itertools
import struct

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import overspill
from conftest import needs_gpu
from gguf_support import QUANTIZED, decode
from overspill._files.model.quantization import check_quantization
from overspill._files.model.safetensors import read_header
from overspill._models.loading.scaled import scaled_tensors
from overspill._native import DType, Encoding, Gpu, MatrixForm, ParameterSpec
from overspill._pool import Handle, choose_pool, open_pool
from overspill._torch import interop, private
from scaled_support import FORMATS

pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered")
DTYPES = torch.float32, torch.bfloat16, torch.float16


@pytest.fixture(params=["baseline", "avx2", "avx512", pytest.param("cuda", marks=needs_gpu)])
def handle(request, monkeypatch):
    on_gpu = request.param == "cuda"
    monkeypatch.setenv("OVERSPILL_SIMD", "" if on_gpu else request.param)
    device = interop.resolve_device("cuda" if on_gpu else "cpu")
    try:
        pool = open_pool(choose_pool(ram="64MiB"), device)
    except overspill.Error as error:
        assert "this processor supports only" in str(error)
        pytest.skip(str(error))
    return Handle(pool, [ParameterSpec("nothing", 1, DType.FLOAT32, [], True)])


def decoded(handle, form, stored, dtype):
    device = handle.pool.device
    stored = stored.to(device)
    values = torch.empty((form.rows, form.columns), dtype=dtype, device=device)
    stream, kind = private.current_stream(device), interop.DTYPES[dtype]
    handle.decode_rows(form, stored.data_ptr(), 0, form.rows, values.data_ptr(), kind, stream)
    return values.cpu()


def assert_same_bits(actual, expected):
    """A NaN is any NaN."""
    assert torch.equal(actual.isnan(), expected.isnan())
    bits = [each.masked_fill(each.isnan(), 0).view(torch.uint8) for each in (actual, expected)]
    assert torch.equal(*bits)


def test_every_encoding_has_an_oracle_here():
    names = {each.name for each in Encoding.all()}
    scaled = "NF4", "FP4", "FP8", "INT4", "NVFP4"
    assert names == {*QUANTIZED, "F32", "F16", "BF16", "MXFP4_PAIRS", *scaled}


@pytest.mark.parametrize("encoding", [*QUANTIZED, "F32", "F16", "BF16"])
def test_any_bytes_decode_as_gguf_decodes_them(handle, encoding):
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[encoding]]
    rng = np.random.default_rng(0)
    for rows, groups in (1, 1), (7, 2), (300, 3), (5, 77), (3, 2 + 2048 // values):
        stored = rng.integers(0, 256, (rows, groups * size), np.uint8)
        form = MatrixForm([(encoding, rows)], groups * values, (1, 1))
        for dtype in DTYPES:
            actual = decoded(handle, form, torch.from_numpy(stored), dtype)
            assert_same_bits(actual, decode(stored, encoding).to(dtype))


def test_gpt_oss_decodes_as_transformers_decodes_it(handle):
    # Every exponent but 255, which stands for no number.
    scales = torch.arange(255, dtype=torch.uint8).repeat(9).view(1, 45, 51)
    codes = torch.randint(256, (*scales.shape, 16), dtype=torch.uint8)
    form = MatrixForm([("MXFP4_PAIRS", 45)], 51 * 32, (1, 1))
    stored = torch.cat([codes.flatten(), scales.flatten()])
    for dtype in torch.float32, torch.bfloat16:
        expected = convert_moe_packed_tensors(codes, scales, dtype=dtype)[0].T.contiguous()
        assert_same_bits(decoded(handle, form, stored, dtype), expected)


def stored_as_read(folder, form, parts):
    """The form and the bytes that loading finds for a weight."""
    save_file({f"layer.{end}": each.contiguous() for end, each in parts.items()}, folder / "file")
    quantization = check_quantization("", {"quantization_config": form.config})
    tensors = scaled_tensors(read_header(str(folder / "file")), quantization, torch.nn.Module())
    weight, file = tensors["layer.weight"].encoded(), (folder / "file").read_bytes()
    runs = (
        struct.pack("f", at) if isinstance(at, float) else file[at.offset_bytes :][:size]
        for at, size in weight.runs()
    )
    return weight.form, torch.frombuffer(bytearray(b"".join(runs)), dtype=torch.uint8)


@pytest.mark.parametrize("name", FORMATS)
def test_scaled_formats_decode_as_their_tools_decode_them(handle, tmp_path, name):
    torch.manual_seed(0)
    step = getattr(FORMATS[name], "weights", {}).get("group_size", 8 if "int4" in name else 2)
    shapes = (2, 16), (131, 208), (21, 2160), (7, 4160), (10, 2086)
    for (rows, columns), made_from in zip(shapes, itertools.cycle(DTYPES[::-1])):
        weight = torch.randn(rows, -(-columns // step) * step) * torch.rand(rows, 1) ** 8
        parts, values = FORMATS[name].encode(weight.to(made_from))
        form, stored = stored_as_read(tmp_path, FORMATS[name], parts)
        for dtype in DTYPES:
            assert_same_bits(decoded(handle, form, stored, dtype), values.to(dtype))


def test_every_code_of_fp8_decodes_as_pytorch_decodes_it(handle):
    codes, scale = torch.arange(256, dtype=torch.uint8), torch.tensor([0.3])
    for dtype in DTYPES:
        scaling = 0, 0, DType.FLOAT32, interop.DTYPES[dtype], False
        form = MatrixForm([("FP8", 1)], 256, (1, 1), [scaling])
        expected = (codes.view(torch.float8_e4m3fn).float() * scale).to(dtype).float()
        stored = torch.cat([codes, scale.view(torch.uint8)])
        assert_same_bits(decoded(handle, form, stored, torch.float32)[0], expected)


def random_matrices(form, count):
    """Bytes that make no value huge or not a number, wherever an encoding keeps its scales."""
    stored = torch.randint(
        256, (count, form.bytes), dtype=torch.uint8, generator=torch.manual_seed(0)
    )
    return torch.where(stored & 0x70 == 0x70, stored & 0x9F, stored & 0xBF)


def on_cpu(form, matrix, inputs):
    pool = open_pool(choose_pool(ram="64MiB"), torch.device("cpu"))
    handle = Handle(pool, [ParameterSpec("nothing", 1, DType.FLOAT32, [], True)])
    outputs = inputs.new_empty((len(inputs), form.rows))
    addresses = inputs.data_ptr(), outputs.data_ptr()
    handle.multiply_vectors(
        form, matrix.data_ptr(), len(inputs), *addresses, interop.DTYPES[inputs.dtype], 0
    )
    return outputs


def test_an_outlier_in_fp16_leaves_its_neighbours_their_precision():
    values = np.random.default_rng(0).normal(size=(64, 32)).astype(np.float32)
    values[:, 0] = 0
    stored = gguf.quantize(values, gguf.GGMLQuantizationType.Q8_0)
    inputs = torch.randn(1, 32, generator=torch.manual_seed(0)).half()
    inputs[0, 0] = 1e3
    actual = on_cpu(MatrixForm([("Q8_0", 64)], 32, (1, 1)), torch.from_numpy(stored), inputs)
    expected = inputs.double() @ decode(stored, "Q8_0").double().T
    assert (actual - expected).norm() < 2**-11 * expected.norm()


@needs_gpu
@pytest.mark.parametrize("encoding", [each.name for each in Encoding.all()])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_gpu_multiplies_to_the_bits_of_the_cpu(encoding, dtype):
    gpu, stream = Gpu.open(0), private.current_stream(torch.device("cuda", 0))
    ragged = 77 * Encoding.find(encoding).group_values
    for columns, offset in (768, 0), (4864, 16), (2048, 2), (ragged, 1):
        form = MatrixForm([(encoding, 37), (encoding, 37)], columns, (1, 1))
        stored, inputs = random_matrices(form, 2), torch.randn(2, columns).to(dtype)
        expected = [on_cpu(form, matrix, inputs) for matrix in stored]
        copies = [torch.cat([matrix[:offset], matrix]).cuda() for matrix in stored]
        first, second = (each.data_ptr() for each in copies)
        inputs = inputs.cuda()
        outputs = inputs.new_ones((4, form.rows))
        rest = inputs.data_ptr(), outputs.data_ptr(), interop.DTYPES[dtype], stream

        table = torch.tensor([second, 0, first, second], device="cuda")
        gpu.multiply_pairs(form, table.data_ptr(), offset, 4, 2, *rest)
        rows = expected[1][0], torch.ones(form.rows, dtype=dtype), expected[0][1], expected[1][1]
        assert_same_bits(outputs.cpu(), torch.stack(rows))

        outputs.fill_(1)
        stop = torch.tensor(50, dtype=torch.int32, device="cuda")
        gpu.multiply_dense(form, first + offset, stop.data_ptr(), 2, *rest)
        expected[0][:, 50:] = 1
        assert_same_bits(outputs[:2].cpu(), expected[0])
