"""Every method by name. To add one, subclass `Method` and list an instance in `METHODS`."""

from collections.abc import Iterable
from pathlib import Path

from lifemem_local.config.settings import DesignSettings, Settings
from lifemem_local.core.errors import UserError, format_suggestion
from lifemem_local.methods.base import Method
from lifemem_local.methods.plus.method import PLUS_METHOD
from lifemem_local.methods.prompted.method import LIFEMEM_METHOD, PROMPTED_METHODS
from lifemem_local.methods.statistical.baselines import BASELINE_METHODS, UNIFORM_METHOD

METHODS: dict[str, Method] = {
    method.name: method for method in (*PROMPTED_METHODS, PLUS_METHOD, *BASELINE_METHODS)
}
RECOMMENDED_METHOD: Method = PLUS_METHOD
CHANCE_METHOD: Method = UNIFORM_METHOD  # The reference that log losses are compared with.
PERSONAL_ADAPTER_METHOD: Method = LIFEMEM_METHOD  # Answers with what `lifemem train` trains.


def get_method(name: str) -> Method:
    """Look up `name` as a user typed it, ignoring case and surrounding spaces."""
    normalized_name = name.strip().lower()
    if normalized_name not in METHODS:
        raise UserError(
            f'There is no method "{name}".{format_suggestion(normalized_name, METHODS)} '
            f"Choose from {', '.join(METHODS)}."
        )
    return METHODS[normalized_name]


def is_baseline(name: str) -> bool:
    return name in METHODS and not METHODS[name].uses_language_model


def select_methods(design: DesignSettings) -> tuple[Method, ...]:
    """Return `design.methods`, with "all" expanded, then the baselines for `design.task`."""
    applicable = [method for method in METHODS.values() if design.task in method.tasks]
    methods: list[Method] = []
    for name in design.methods:
        methods += applicable if name.lower() == "all" else [get_method(name)]
    for method in methods:
        if method not in applicable:
            raise UserError(
                f'The method "{method.name}" needs answers that the task "{design.task}" hides. '
                f"Leave it out, or use --task {' or --task '.join(method.tasks)}."
            )
    if design.baselines:
        methods += [method for method in applicable if not method.uses_language_model]
    if not methods:
        raise UserError(f"design.methods is empty. Choose from {', '.join(METHODS)}.")
    return tuple(dict.fromkeys(methods))


def choose_default_method(names: Iterable[str]) -> Method:
    """Return the method among `names` that `ask` and `poll` use without --method."""
    return max(map(get_method, names), key=lambda method: (method.priority, method.uses_events))


def list_hub_models(settings: Settings) -> list[str]:
    """Return the Hugging Face names of the models that a study, `ask` or `poll` may load."""
    names = [settings.model.name, settings.memory.encoder, settings.memory.retriever or ""]
    requested_names = {name.strip().lower() for name in settings.design.methods}
    for method in METHODS.values():
        if requested_names & {method.name, "all"}:
            names += method.get_model_names(settings).values()
    return [name for name in dict.fromkeys(names) if name and not Path(name).expanduser().exists()]
