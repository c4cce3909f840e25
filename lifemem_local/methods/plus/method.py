"""The registry entry of `lifemem-plus`."""

from collections.abc import Mapping
from dataclasses import replace

from lifemem_local.config.settings import Settings
from lifemem_local.core.types import Ints
from lifemem_local.item_model.locate import get_weights_path, hash_weights
from lifemem_local.masking import MaskedPanel
from lifemem_local.methods.base import ENCODER, NLI_MODEL, Cost, Method, Predictor, Workload
from lifemem_local.methods.statistical.baselines import estimate_regression_seconds
lazy from lifemem_local.memory.record import READER_VERSION
lazy from lifemem_local.methods.plus.cost import estimate_wave_seconds
lazy from lifemem_local.methods.plus.predictor import PlusPredictor
lazy from lifemem_local.methods.record import add_record_reader
lazy from lifemem_local.runtime import ModelRuntime

DISK_BYTES_PER_WAVE = 8e6


class PlusMethod(Method):
    def fit(
        self, masked_panel: MaskedPanel, respondent_indices: Ints, runtime: ModelRuntime
    ) -> Predictor:
        return add_record_reader(PlusPredictor(masked_panel, runtime), masked_panel, runtime)

    def get_model_names(self, settings: Settings) -> dict[str, str]:
        names = super().get_model_names(settings) | {ENCODER: settings.memory.encoder}
        if settings.plus.entailment:
            names[NLI_MODEL] = settings.plus.entailment
        return names

    def get_key_parts(self, settings: Settings, model_hashes: Mapping[str, str]) -> list[object]:
        plus_settings = replace(
            settings.plus,
            entailment=model_hashes.get(NLI_MODEL, ""),
            item_model=hash_weights(get_weights_path(settings.plus.item_model)),
        )
        reader = [READER_VERSION, settings.memory.decay] if settings.plus.entailment else []
        return [plus_settings, model_hashes[ENCODER], *reader]

    def estimate_cost(self, workload: Workload) -> Cost:
        settings, questions = workload.settings, list(workload.questions_by_wave.values())
        wave_seconds = estimate_wave_seconds(
            workload.mask_last_wave(), questions[-1], settings, workload.parameter_count
        )
        return Cost(
            seconds=wave_seconds * len(questions) + estimate_regression_seconds(workload),
            disk_bytes=DISK_BYTES_PER_WAVE * len(questions),
        )


PLUS_METHOD = PlusMethod(
    name="lifemem-plus",
    version="0.2.0",
    priority=2,
    uses_language_model=True,
    uses_events=True,
    uses_shared_basis=True,
    has_self_assessment=True,
    averages_option_orders=True,
    polls_everyone=True,
    text_method_name="lifemem-no-adapter",
)
