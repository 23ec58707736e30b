"""Loading whichever of diffusers' pipelines or models some files hold."""

from typing import Any

import torch
from torch import nn

from ...._base.extras import require
from ...._files.diffusers import INDEX, DiffusersFiles, Settings
from ...._native import Error, FormatError
from ...offload import open_on_all_ranks
from ..destination import Destination

_REFUSED = (
    "offload_folder",
    "output_loading_info",
    "parallel_config",
    "random_weights",
    "sparse",
    "use_flashpack",
)


def load_diffusers(
    source: str,
    files: DiffusersFiles | None,
    destination: Destination,
    auto_class: Any,
    kwargs: dict[str, Any],
    load_transformers: Any,
) -> Any:
    """`load_transformers` loads a pipeline's text encoders."""
    for library in ("diffusers", "accelerate"):
        require(library, "diffusion", f"loading {source}")
    from .model import load_model
    from .pipeline import load_pipeline

    kwargs = dict(kwargs)
    for name in _REFUSED:
        if kwargs.pop(name, None):
            raise Error(f"overspill.load takes no {name} for diffusers' models, such as {source}")
    kwargs.pop("low_cpu_mem_usage", None)
    older = kwargs.pop("torch_dtype", None)
    dtype = kwargs.pop("dtype", None) or older
    is_pipeline = isinstance(files, Settings) and files.is_of_a_pipeline
    if auto_class is not None:
        _check_class(source, files, auto_class, is_pipeline)
    assert files is not None
    open_on_all_ranks(destination.pool, destination.device)  # Before any download.
    with torch.inference_mode(False):
        if isinstance(files, Settings) and is_pipeline:
            return load_pipeline(
                source, files.fields, destination, auto_class, dtype, kwargs, load_transformers
            )
        return load_model(source, files, destination, auto_class, dtype, kwargs)


def _check_class(source: str, files: DiffusersFiles | None, kind: Any, is_pipeline: bool) -> None:
    name = kind.__name__
    if getattr(kind, "config_name", None) == INDEX and not is_pipeline:
        raise FormatError(
            f"{source} has no {INDEX}, so it cannot be loaded as {name}. For a whole pipeline in "
            "one file, pass what from_single_file returns to overspill.offload."
        )
    if files is None:
        raise FormatError(f"{source} holds none of diffusers' models, so it is no {name}")
    if is_pipeline and issubclass(kind, nn.Module):
        raise FormatError(f"{source} is a pipeline. To load its {name}, pass subfolder.")
