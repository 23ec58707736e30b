"""ggml's product of a matrix with one vector, from a build of llama.cpp with shared libraries."""

import ctypes
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

TYPES = {"F32": 0, "F16": 1, "BF16": 30, "MXFP4": 39, "IQ4_NL": 20, "IQ4_XS": 23}
TYPES |= {"Q4_0": 2, "Q4_1": 3, "Q5_0": 6, "Q5_1": 7, "Q8_0": 8}
TYPES |= {"Q2_K": 10, "Q3_K": 11, "Q4_K": 12, "Q5_K": 13, "Q6_K": 14}
_ADDRESS, _SIZE = ctypes.c_void_p, ctypes.c_size_t


class _ContextSettings(ctypes.Structure):
    _fields_ = (("size", _SIZE), ("buffer", _ADDRESS), ("no_alloc", ctypes.c_bool))


class Ggml:
    def __init__(self, folder: Path) -> None:
        self._library = ctypes.CDLL(str(folder / "libggml-cpu.so"))
        self._call("ggml_cpu_init")

    def _call(self, name: str, *arguments: Any) -> Any:
        """Every integer that these take or return fits a 64-bit register."""
        function = getattr(self._library, name)
        function.restype = _ADDRESS
        return function(*(_SIZE(each) if isinstance(each, int) else each for each in arguments))

    def products(
        self, encoding: str, matrix: torch.Tensor, vector: torch.Tensor, threads: int
    ) -> Iterator[Callable[[], torch.Tensor]]:
        """One for each of ggml's layouts that takes this matrix: as stored, and repacked."""
        for layout in self._layouts():
            weights, work = (
                self._call("ggml_init", _ContextSettings(size, None, size < 2**20))
                for size in (2**16, 2**26)
            )
            rows, columns = len(matrix), len(vector)
            tensor = self._call("ggml_new_tensor_2d", weights, TYPES[encoding], columns, rows)
            buffer = self._call("ggml_backend_alloc_ctx_tensors_from_buft", weights, layout)
            inputs = self._call("ggml_new_tensor_1d", work, TYPES["F32"], columns)
            ctypes.memmove(self._call("ggml_get_data", inputs), vector.data_ptr(), vector.nbytes)
            product = self._call("ggml_mul_mat", work, tensor, inputs)
            if (self._call("ggml_backend_dev_supports_op", self._device(), product) or 0) & 0xFF:
                self._call("ggml_backend_tensor_set", tensor, matrix.data_ptr(), 0, matrix.nbytes)
                yield self._runner(work, product, rows, threads)
            self._call("ggml_backend_buffer_free", buffer)
            for context in (weights, work):
                self._call("ggml_free", context)

    def _runner(
        self, work: int, product: int, rows: int, threads: int
    ) -> Callable[[], torch.Tensor]:
        graph = self._call("ggml_new_graph", work)
        self._call("ggml_build_forward_expand", graph, product)
        outputs = (ctypes.c_float * rows).from_address(self._call("ggml_get_data", product))

        def run() -> torch.Tensor:
            self._call("ggml_graph_compute_with_ctx", work, graph, threads)
            return torch.frombuffer(outputs, dtype=torch.float32)

        return run

    def _device(self) -> Any:
        return self._call("ggml_backend_reg_dev_get", self._call("ggml_backend_cpu_reg"), 0)

    def _layouts(self) -> Iterator[int]:
        yield self._call("ggml_backend_cpu_buffer_type")
        address = self._call(
            "ggml_backend_reg_get_proc_address",
            self._call("ggml_backend_cpu_reg"),
            b"ggml_backend_dev_get_extra_bufts",
        )
        others = ctypes.CFUNCTYPE(ctypes.POINTER(_ADDRESS), _ADDRESS)(address)(self._device())
        yield from itertools.takewhile(bool, map(others.__getitem__, itertools.count()))
