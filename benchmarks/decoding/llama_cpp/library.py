"""llama.cpp's C interface, as of November 2026.

Its programs load the model again for each setting of the cache of experts. Through the library,
one load serves a whole sweep, and llama.cpp can be given the very tokens that overspill gets.
"""

import collections
import ctypes
import re
from ctypes import c_bool, c_char_p, c_float, c_int32, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

LIBRARY = "libllama.so"
_DEBUG = 1  # ggml_log_level.
_CPU, _GPU = 0, 1  # ggml_backend_dev_type.
_COPIED, _MAPPED = 0, 1  # llama_load_mode.
_DECODE = 1  # llama_process_type.
_PADDING = 256  # Of a sequence's keys and values.
_Logger = ctypes.CFUNCTYPE(None, c_int32, c_char_p, c_void_p)


def _fields(*runs: tuple[Any, str]) -> list[tuple[str, Any]]:
    """With spare room at the end, in case another version's struct is larger."""
    named = [(name, kind) for kind, names in runs for name in names.split()]
    return [*named, ("spare", ctypes.c_char * 256)]


class _Override(ctypes.Structure):
    _fields_ = (("pattern", c_char_p), ("buft", c_void_p))


class _ModelParams(ctypes.Structure):
    _fields_ = _fields(
        (c_void_p, "devices"),
        (ctypes.POINTER(_Override), "tensor_buft_overrides"),
        (c_int32, "n_gpu_layers split_mode load_mode lazy_mode main_gpu"),
        (c_void_p, "tensor_split progress_callback progress_callback_user_data kv_overrides"),
        (c_bool, "vocab_only check_tensors use_extra_bufts no_host no_alloc load_mtp"),
    )


class _ContextParams(ctypes.Structure):
    _fields_ = _fields(
        (c_int32, "n_ctx n_batch n_ubatch n_seq_max n_rs_seq n_outputs_max n_outputs_max_per_seq"),
        (c_int32, "n_threads n_threads_batch ctx_type rope_scaling_type pooling_type"),
        (c_int32, "attention_type flash_attn_type"),
        (c_float, "rope_freq_base rope_freq_scale yarn_ext_factor yarn_attn_factor"),
        (c_float, "yarn_beta_fast yarn_beta_slow"),
        (c_int32, "yarn_orig_ctx"),
        (c_void_p, "cb_eval cb_eval_user_data"),
        (c_int32, "type_k type_v"),
        (c_size_t, "moe_cache_size"),
        (c_float, "moe_cache_cpu_share"),
        (c_void_p, "abort_callback abort_callback_data"),
        (c_bool, "embeddings offload_kqv no_perf op_offload swa_full kv_unified"),
    )


# Another layout would put other values in these.
_DEFAULTS = {
    _ModelParams: {"n_gpu_layers": -1, "load_mode": -1, "use_extra_bufts": True, "no_host": False},
    _ContextParams: {
        "n_ubatch": 512,
        "n_outputs_max_per_seq": 1,
        "yarn_beta_slow": -1,
        "type_v": 1,
        "embeddings": False,
        "offload_kqv": True,
        "swa_full": True,
        "kv_unified": False,
    },
}


class Library:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._library = ctypes.CDLL(str(folder / LIBRARY))
        self.log: collections.deque[str] = collections.deque(maxlen=40)
        self._logger = _Logger(self._note)
        self.call("llama_log_set", self._logger, None)
        self.call("ggml_backend_load_all_from_path", bytes(folder))
        self.call("llama_backend_init")

    def _note(self, level: int, text: bytes, _: Any) -> None:
        if level != _DEBUG:
            self.log.append(text.decode(errors="replace"))

    def call(self, name: str, *arguments: Any, gives: Any = c_void_p) -> Any:
        """Every integer that these take fits a 64-bit register."""
        function = getattr(self._library, name)
        function.restype = gives
        return function(*(c_size_t(each) if isinstance(each, int) else each for each in arguments))

    def failure(self, what: str) -> RuntimeError:
        return RuntimeError(f"llama.cpp could not {what}. Its log ends:\n{''.join(self.log)}")

    def params(self, name: str, kind: Any, **changes: Any) -> Any:
        params = self.call(f"llama_{name}_default_params", gives=kind)
        if any(getattr(params, key) != value for key, value in _DEFAULTS[kind].items()):
            raise RuntimeError(f"llama_{name}_params in {self._folder} is of another version")
        for key, value in changes.items():
            setattr(params, key, value)
        return params

    def description(self) -> str:
        """Its version, and the instructions that it was built to use."""
        names = "llama_version", "llama_print_system_info"
        return ": ".join(self.call(name, gives=c_char_p).decode() for name in names)

    def start_gpu(self) -> None:
        """Makes the driver's context, so that its memory can be counted."""
        if not (device := self.call("ggml_backend_dev_by_type", _GPU)):
            ctypes.CDLL(str(self._folder / "libggml-cuda.so"))  # Its error is the likeliest cause.
            raise self.failure("find a GPU")
        free, total = (ctypes.byref(c_size_t()) for _ in range(2))
        self.call("ggml_backend_dev_memory", device, free, total)

    def cpu_function(self, name: str, *kinds: Any) -> Any:
        backend = self.call(
            "ggml_backend_dev_backend_reg", self.call("ggml_backend_dev_by_type", _CPU)
        )
        address = self.call("ggml_backend_reg_get_proc_address", backend, name.encode())
        return ctypes.CFUNCTYPE(c_void_p, *kinds)(address)


class Model:
    def __init__(
        self, library: Library, path: Path, gpu_layers: int, on_host: list[str], mapped: bool
    ) -> None:
        """`on_host` names tensors. Repacking would copy those of a mapped file, so it is off."""
        self.library = library
        host = library.call("ggml_backend_cpu_buffer_type")
        pattern = f"^({'|'.join(map(re.escape, on_host))})$".encode()
        params = library.params(
            "model",
            _ModelParams,
            tensor_buft_overrides=(_Override * 2)(_Override(pattern, host)) if on_host else None,
            n_gpu_layers=gpu_layers,
            load_mode=_MAPPED if mapped else _COPIED,
            use_extra_bufts=not mapped,
        )
        self.handle = library.call("llama_model_load_from_file", bytes(path), params)
        if not self.handle:
            raise library.failure(f"load {path}")
        vocabulary = library.call("llama_model_get_vocab", self.handle)
        self.vocabulary = library.call("llama_vocab_n_tokens", vocabulary, gives=c_int32)

    def close(self) -> None:
        self.library.call("llama_model_free", self.handle)


class Context:
    def __init__(
        self,
        model: Model,
        sequences: int,
        longest_step: int,
        length: int,
        threads: int,
        cache_bytes: int,
        cpu_share: float,
    ) -> None:
        self._model, self._library, self._call = model, model.library, model.library.call
        params = self._library.params(
            "context",
            _ContextParams,
            n_ctx=sequences * -(-length // _PADDING) * _PADDING,
            n_batch=sequences * longest_step,
            n_ubatch=sequences * longest_step,
            n_seq_max=sequences,
            n_outputs_max=sequences,
            n_threads=threads,
            n_threads_batch=threads,
            moe_cache_size=cache_bytes,
            moe_cache_cpu_share=cpu_share,
            swa_full=False,
        )
        self._handle = self._call("llama_init_from_model", model.handle, params)
        if not self._handle:
            raise self._library.failure("make a context")
        pool_params = ctypes.create_string_buffer(4096)
        self._call("ggml_threadpool_params_init", pool_params, threads)
        self._threads = self._library.cpu_function("ggml_threadpool_new", c_void_p)(pool_params)
        self._call("llama_attach_threadpool", self._handle, self._threads, None)
        self._batch = self._call("llama_batch_ext_init", self._handle)
        self._position = 0

    def forget(self) -> None:
        self._call("llama_memory_clear", self._call("llama_get_memory", self._handle), False)
        self._position = 0

    def step(self, tokens: list[list[int]]) -> list[int]:
        """Adds these to each sequence, and gives the likeliest to come next."""
        call, batch, lasts = self._call, self._batch, []
        call("llama_batch_ext_clear", batch)
        for sequence, own in enumerate(tokens):
            for position, token in enumerate(own, self._position):
                index = call("llama_batch_ext_add_token", batch, sequence, token, gives=c_int32)
                if index < 0:
                    raise self._library.failure(f"take the token {token}")
                call("llama_batch_ext_set_pos", batch, index, ctypes.byref(c_int32(position)))
            call("llama_batch_ext_set_output_logits", batch, index, True)
            lasts.append(index)
        if call("llama_process", self._handle, _DECODE, batch, gives=c_int32):
            raise self._library.failure("decode")
        self._position += len(tokens[0])
        rows = (call("llama_get_logits_ith", self._handle, index) for index in lasts)
        logits = (c_float * self._model.vocabulary).from_address
        return [int(np.frombuffer(logits(row), np.float32).argmax()) for row in rows]

    def close(self) -> None:
        self._call("llama_batch_ext_free", self._batch)
        self._call("llama_free", self._handle)
        self._library.cpu_function("ggml_threadpool_free", c_void_p)(self._threads)
