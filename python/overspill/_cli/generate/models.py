"""Loading the model, with its adapter and its draft."""

import dataclasses
from typing import Any, NamedTuple

from ... import _interop as interop
from ..._native import BudgetError, Error, parse_bytes
from ..console import saying_warnings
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
        self._draft = None
        own: ModelSettings = settings
        if settings.draft is not None:
            draft = dataclasses.replace(_with_share(settings, _DRAFT_SHARE), model=settings.draft)
            self._draft = LanguageModel(draft, may_have_encoder=True)
            own = _with_share(settings, 1 - _DRAFT_SHARE)
        self.main = LanguageModel(own, may_have_encoder=True)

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
        if self.main.template is not None or self.main.adapter is not None:
            self.main.stop_at_end_of_answer(model)
        return Models(self.main.adapt(model).eval(), assistance)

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
