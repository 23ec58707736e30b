"""Loading the model, with its adapter and its draft."""

import dataclasses
import os
from typing import Any, NamedTuple

from ... import _interop as interop
from ..._hf import adapters
from ..._native import BudgetError, Error, FormatError, parse_bytes
from ..console import saying_warnings
from ..extras import require
from ..language_model import LanguageModel
from ..settings import ModelSettings, is_auto
from .settings import GenerateSettings

_DRAFT_SHARE = 0.25  # Of each budget that is given.


class Models(NamedTuple):
    main: Any
    assistance: dict[str, Any]  # The arguments that make `generate` use a draft.


class Sources:
    """Everything short of the weights, so that mistakes are found before those download."""

    def __init__(self, settings: GenerateSettings) -> None:
        self.device = interop.resolve_device(settings.device)
        self._dtype = interop.resolve_dtype(settings.dtype)
        interop.engine_options(self.device, settings.gpu, settings.ram, settings.disk)
        self._sparse = settings.sparse.value if settings.sparse else None
        self._adapter = self._draft = None
        own: ModelSettings = settings
        if settings.draft is not None:
            draft = dataclasses.replace(_with_share(settings, _DRAFT_SHARE), model=settings.draft)
            self._draft = LanguageModel(draft, may_have_encoder=True)
            own = _with_share(settings, 1 - _DRAFT_SHARE)
        if (base := adapters.base_of(settings.model)) is None:
            self.main = LanguageModel(own, may_have_encoder=True)
            return
        require("peft", "lora", f"the adapter {settings.model}")
        self._adapter = settings.model
        has_tokenizer = os.path.isfile(os.path.join(settings.model, "tokenizer_config.json"))
        try:
            self.main = LanguageModel(
                dataclasses.replace(own, model=base), settings.model if has_tokenizer else None
            )
        except FormatError as error:
            config = os.path.join(settings.model, adapters.CONFIG_NAME)
            raise FormatError(f"{error}. It is the base model that {config} names.") from error

    def load(self) -> Models:
        try:
            with saying_warnings():
                model = self.main.load(self._dtype, self.device, sparse=self._sparse)
            assistance = self._assistance()
        except BudgetError as error:
            if self._draft is None:
                raise
            raise BudgetError(
                f"{error} That is one model's share: the draft gets {_DRAFT_SHARE:.0%} of each "
                "budget, and the main model the rest."
            ) from error
        if self.main.template is not None or self._adapter is not None:
            self.main.stop_at_end_of_answer(model)
        if self._adapter is not None:
            model = adapters.load_adapter(model, self._adapter)
        return Models(model.eval(), assistance)

    @property
    def context(self) -> int | None:
        limits = [each.context for each in (self.main, self._draft) if each and each.context]
        return min(limits, default=None)

    def _assistance(self) -> dict[str, Any]:
        if self._draft is None:
            return {}
        if self._draft.has_encoder != self.main.has_encoder:
            raise Error("the draft must have an encoder if the model does, and not otherwise")
        arguments = {"assistant_model": self._draft.load(self._dtype, self.device)}
        if self._draft.vocabulary != self.main.vocabulary:
            arguments["tokenizer"] = self.main.tokenizer
            arguments["assistant_tokenizer"] = self._draft.tokenizer
        return arguments


def _with_share(settings: ModelSettings, share: float) -> ModelSettings:
    def part(budget: str) -> str:
        return budget if is_auto(budget) else str(int(parse_bytes(budget) * share))

    return dataclasses.replace(settings, gpu=part(settings.gpu), ram=part(settings.ram))
