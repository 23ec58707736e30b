"""Each encoding decodes to its oracle's bits."""

import gguf
import numpy as np
import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import overspill
from conftest import needs_gpu
from gguf_support import QUANTIZED, decode
from overspill._native import DType, Encoding, MatrixForm, ParameterSpec
from overspill._pool import Handle, choose_pool, open_pool
from overspill._torch import interop, private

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
    assert names == {*QUANTIZED, "F32", "F16", "BF16", "MXFP4_PAIRS"}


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
