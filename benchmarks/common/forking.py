"""Starting a benchmark's processes without importing the libraries in each."""

import multiprocessing
import os


def fork_after_importing(*modules: str) -> None:
    """They are imported once, without starting CUDA, which would not survive a fork."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(list(modules))
