"""Trainer's loading of a checkpoint's weights, one at a time and under the model's own names."""

from typing import Any

import transformers

from .._files.model.weights import safetensors_in
from .._models.loading.saved_adapter import set_adapter_weights
from .._models.loading.saved_state import saved_state
from .._sharding.roles import gathered


class ReloadingTrainer(transformers.Trainer):
    model: Any

    def _load_best_model(self) -> None:
        folder = self.state.best_model_checkpoint or ""
        if vars(self.model).get("_hf_peft_config_loaded"):
            # The stock code reloads only an adapter that PEFT's own class holds.
            with gathered():
                set_adapter_weights(self.model, folder, self.model.active_adapters()[0])
        elif not self._reload(self.model, folder):
            super()._load_best_model()

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if not self._reload(self.model if model is None else model, resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _reload(self, model: Any, folder: str) -> bool:
        """False for an adapter or a plain module, which are saved under their own names."""
        model = self.accelerator.unwrap_model(model, keep_torch_compile=False)
        files = safetensors_in(folder)
        if not files or not isinstance(model, transformers.PreTrainedModel):
            return False
        with gathered():
            result = model.load_state_dict(saved_state(model, files), strict=False)
        untied = [key for key in result.missing_keys if key not in model.all_tied_weights_keys]
        self._issue_warnings_after_load(result._replace(missing_keys=untied))
        return True
