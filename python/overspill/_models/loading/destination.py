"""Where a model that is being loaded goes."""

from typing import NamedTuple

import torch

from ..._native import ModelOptions
from ..._pool import Pool
from ..._runtime.structure import BlockChoice
from ..._torch import interop
from ..components import first_turn


class Destination(NamedTuple):
    pool: Pool
    device: torch.device
    blocks: BlockChoice | None
    offload_activations: interop.Choice
    is_in_a_pipeline: bool = False

    def options_for(self, kind: type) -> ModelOptions:
        options = interop.model_options(self.offload_activations)
        options.turn = first_turn(kind, self.is_in_a_pipeline)
        return options
