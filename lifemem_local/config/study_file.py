"""Reads a study file into settings, checking each key against the settings classes."""

import math
import re
import tomllib
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from datetime import date
from pathlib import Path
from types import NoneType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from lifemem_local.config.settings import Settings
from lifemem_local.core.codes import normalize_cell, truncate_errors
from lifemem_local.core.errors import UserError, format_suggestion

MAX_FILE_BYTES = 1_000_000
MODEL_KEYS = {
    "model": ["name"],
    "memory": ["encoder", "retriever"],
    "plus": ["entailment", "item_model"],
}
_TYPE_DESCRIPTIONS = {
    str: "text in quotes",
    Path: "a path in quotes",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
}


class _CommandLineValue(str):
    """A value from a command line, where commas separate the items of a list."""


def load_settings(path: Path, overrides: Mapping[str, object] = {}) -> Settings:
    return parse_settings(_read_toml(path), path.parent, str(path), overrides)


def parse_settings(
    table: Mapping[str, Any],
    base_directory: Path,
    source: str,
    overrides: Mapping[str, object] = {},
) -> Settings:
    """Validate `table`, resolving paths against `base_directory` and naming it `source` in errors.

    `overrides` are by dotted key, such as "design.seed". An override of None is ignored.
    """
    table = dict(table)
    for dotted, value in overrides.items():
        section, _, key = dotted.partition(".")
        if value is not None and isinstance(keys := table.get(section, {}), Mapping):
            table[section] = {
                **keys,
                key: _CommandLineValue(value) if isinstance(value, str) else value,
            }
    sections = {
        name: annotation
        for name, annotation in get_type_hints(Settings).items()
        if is_dataclass(annotation)
    }
    errors, parsed_sections = [], {}
    for name, keys in table.items():
        if name not in sections:
            hint = _suggest_section(name, sections) or format_suggestion(name, sections)
            hint = hint or f" The sections are {', '.join(sections)}."
            errors.append(f'{source}: "{name}" is not a section.{hint}')
        elif not isinstance(keys, Mapping):
            errors.append(f"{source}: {name} must be a section that starts with [{name}].")
        else:
            parsed_sections[name], section_errors = _parse_section(
                name, keys, sections, base_directory
            )
            errors += [f"{source}: {error}" for error in section_errors]
    if errors:
        raise UserError(*truncate_errors(errors))
    return Settings(**parsed_sections, source=source)


def serialize_settings(settings: Settings) -> dict[str, Any]:
    """The inverse of `parse_settings`: JSON-compatible values, with absolute paths."""
    return {
        name: keys for name, keys in _serialize_value(settings).items() if isinstance(keys, dict)
    }


def _serialize_value(value: Any) -> Any:
    if is_dataclass(value):
        return {field.name: _serialize_value(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, Mapping):
        return {key: _serialize_value(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [_serialize_value(item) for item in value]
    return str(value.absolute()) if isinstance(value, Path) else value


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise UserError(f"{path} is over 1 MB, so it is not a study file. Give the .toml file.")
        text = content.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
        if re.search(r"(?:\.[\w \t\"'-]{1,99}){99}", text):  # tomllib would take hours.
            raise ValueError("a key has too many dots")
        return tomllib.loads(text)
    except OSError as error:
        raise UserError(
            f"{path}: {error.strerror}. Give a study file, or draft one with: lifemem init FILE"
        ) from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save the study file as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{path} is not valid TOML: {error}. Put text in straight quotes and lists in"
            " [brackets], use plain spaces, and write paths with / in place of \\."
        ) from error


def _parse_section(
    name: str, keys: Mapping[str, Any], sections: Mapping[str, Any], base_directory: Path
) -> tuple[Any, list[str]]:
    hints = get_type_hints(sections[name])
    bounds = {field.name: field.metadata for field in fields(sections[name])}
    values, errors = {}, []
    for key, raw_value in keys.items():
        if key not in hints:
            hint = _suggest_section(key, sections) or format_suggestion(key, hints)
            hint = hint or f" The keys of [{name}] are {', '.join(hints)}."
            errors.append(f"{name}.{key} is not a setting.{hint}")
            continue
        try:
            value = _convert_value(raw_value, hints[key], base_directory)
        except ValueError, OverflowError, RuntimeError:
            errors.append(
                f"{name}.{key} is {raw_value!r:.80}, but must be {_describe_type(hints[key])}."
            )
            continue
        minimum, maximum = (
            bounds[key].get("minimum", -math.inf),
            bounds[key].get("maximum", math.inf),
        )
        if isinstance(value, int | float) and not minimum <= value <= maximum:
            range_text = (
                f"at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
            )
            errors.append(f"{name}.{key} is {value}, but must be {range_text}.")
        else:
            values[key] = value
    # A model name may be a path, which is also relative to the study file.
    for key in MODEL_KEYS.get(name, []):
        if values.get(key) and not isinstance(keys[key], _CommandLineValue):
            values[key] = _resolve_model_path(values[key], base_directory)
    return sections[name](**values), errors


def _resolve_model_path(name: str, base_directory: Path) -> str:
    try:
        path = _convert_value(name, Path, base_directory)
        return str(path) if path.exists() else name
    except ValueError, OSError, RuntimeError:
        return name


def _suggest_section(key: str, sections: Mapping[str, Any]) -> str:
    section_names = [
        f"[{name}]" for name, annotation in sections.items() if key in annotation.__annotations__
    ]
    return f' Move "{key}" under {" or ".join(section_names)}.' if section_names else ""


def _convert_value(value: Any, annotation: Any, base_directory: Path) -> Any:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Union:
        for argument in arguments:
            try:
                return _convert_value(value, argument, base_directory)
            except ValueError:
                continue
    elif origin is Literal:
        for choice in arguments:
            if str(choice).casefold() == str(value).casefold():
                return choice
    elif origin is tuple and value is not None and not isinstance(value, Mapping):
        if isinstance(value, _CommandLineValue):
            value = _split_list(value)
        items = value if isinstance(value, list | tuple | range) else [value]
        return tuple(_convert_value(item, arguments[0], base_directory) for item in items)
    elif origin is dict and isinstance(value, Mapping):
        return {
            normalize_cell(key): _convert_value(item, arguments[1], base_directory)
            for key, item in value.items()
        }
    elif origin is None:
        return _convert_scalar(value, annotation, base_directory)
    raise ValueError(value)


def _split_list(text: str) -> list[str]:
    """Split `a,b` or `["a", "b"]`, whose quotes a shell may have removed."""
    if match := re.fullmatch(r"\s*\[([^\[\]]*)\]\s*", text):
        text = re.sub(r"[\"']", "", match[1])
    return [item for item in text.split(",") if item.strip()]


def _convert_scalar(value: Any, annotation: Any, base_directory: Path) -> Any:
    if annotation is NoneType and value is None:
        return None
    if annotation is bool and str(value).casefold() in ("true", "false"):
        return str(value).casefold() == "true"
    if not isinstance(value, bool):
        if annotation is str and isinstance(value, str):
            return value.strip()
        if annotation is str and isinstance(value, int | float | date):
            return normalize_cell(value)
        if (
            annotation is Path
            and isinstance(value, str | Path)
            and value
            and "\0" not in str(value)
        ):
            return (base_directory / Path(value).expanduser()).absolute()
        if annotation is int and isinstance(value, int | float | str):
            number = int(normalize_cell(value))
            if abs(number) < 2**63:
                return number
        if (
            annotation is float
            and isinstance(value, int | float | str)
            and math.isfinite(float(value))
        ):
            return float(value)
    raise ValueError(value)


def _describe_type(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return " or ".join(f'"{choice}"' for choice in arguments)
    if origin is tuple:
        return f"a list in [brackets] (each item {_describe_type(arguments[0])})"
    if origin is dict:
        return f"a table (each value {_describe_type(arguments[1])})"
    if origin is not None:
        return " or ".join(
            _describe_type(argument) for argument in arguments if argument is not NoneType
        )
    return _TYPE_DESCRIPTIONS[annotation]
