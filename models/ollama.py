"""Finds installed Ollama models, and converts Ollama's GGUF dialect to llama.cpp's."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lifemem_local.core.errors import UserError
lazy from lifemem_local.models.gguf_file import Tensor

DEFAULT_NAME_PARTS = ("registry.ollama.ai", "library")  # The host and the namespace.
NAME = re.compile(r"((?:\w[\w.-]*/){0,2}\w[\w.-]*)(?::(\w[\w.-]*))?", re.ASCII)
LAYER_TYPE_PREFIX = "application/vnd.ollama.image."

# The differences that Ollama's own loader translates, in llama/compat/ of its source.
_NON_TEXT_PREFIXES = ("v.", "mm.", "mtp.")  # Vision, projector and speculative decoding weights.
_RENAMED_KEYS = {
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
# Ollama keeps its templates outside the file, in Go's syntax. These are the families' formats.
_CHAT_TEMPLATES = {
    "mistral3": (
        "{{ bos_token }}{% for m in messages %}"
        "{% if m.role == 'system' %}[SYSTEM_PROMPT]{{ m.content }}[/SYSTEM_PROMPT]"
        "{% elif m.role == 'user' %}[INST]{{ m.content }}[/INST]"
        "{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
    ),
    "qwen35": (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n\n</think>\n\n{% endif %}"
    ),
}


def find_ollama_model(name: str) -> Path | None:
    """Return the GGUF file of the installed model `name`, spelled as in `ollama list`."""
    match = NAME.fullmatch(name)
    if not match:
        return None
    parts = match[1].split("/")
    parts = [*DEFAULT_NAME_PARTS[: 3 - len(parts)], *parts, match[2] or "latest"]
    for directory in _list_model_directories():
        manifest = directory.joinpath("manifests", *parts)
        if manifest.is_file():
            return _find_weights_blob(name, manifest, directory / "blobs")
    return None


def list_ollama_names() -> list[str]:
    names = set()
    for directory in _list_model_directories():
        for manifest in directory.glob("manifests/*/*/*/*"):
            repository = "/".join(manifest.parts[-4:-1])
            for default in DEFAULT_NAME_PARTS:
                repository = repository.removeprefix(f"{default}/")
            names.add(f"{repository}:{manifest.name}")
    return sorted(names)


def is_ollama_dialect(metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> bool:
    architecture = metadata.get("general.architecture")
    return architecture in _CHAT_TEMPLATES and (
        any(name.startswith(_NON_TEXT_PREFIXES) or name.endswith(".ssm_dt") for name in tensors)
        or any(f"{architecture}.{key}" in metadata for key in _RENAMED_KEYS)
    )


def convert_ollama_dialect(
    metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the text model's metadata and tensors, as llama.cpp's converter writes them."""
    architecture = metadata["general.architecture"]
    converted = {"tokenizer.chat_template": _CHAT_TEMPLATES[architecture]}
    for key, value in metadata.items():
        prefix, _, suffix = key.partition(".")
        if suffix == "attention.head_count_kv" and isinstance(value, list):
            value = max(value)  # One count per layer, with 0 for recurrent layers.
        elif suffix == "rope.dimension_sections":
            value = [*value, 0][:4]
        if (
            prefix in (architecture, "tokenizer")
            and not suffix.startswith("vision")
            and value != []
        ):
            converted[f"{prefix}.{_RENAMED_KEYS.get(suffix, suffix)}"] = value
    if architecture == "mistral3" and converted.get("tokenizer.ggml.pre", "default") == "default":
        converted["tokenizer.ggml.pre"] = "tekken"
    return converted | {"general.architecture": architecture}, {
        re.sub(r"\.ssm_dt$", ".ssm_dt.bias", name): tensor
        for name, tensor in tensors.items()
        if not name.startswith(_NON_TEXT_PREFIXES)
    }


def _list_model_directories() -> list[Path]:
    if directory := os.environ.get("OLLAMA_MODELS"):
        return [Path(directory)]
    # The second is the home directory of Ollama's Linux service.
    return [home / ".ollama" / "models" for home in (Path.home(), Path("/usr/share/ollama"))]


def _find_weights_blob(name: str, manifest: Path, blob_directory: Path) -> Path:
    try:
        digests = {
            layer["mediaType"].removeprefix(LAYER_TYPE_PREFIX): layer["digest"]
            for layer in json.loads(manifest.read_bytes())["layers"] or ()
        }
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{manifest} cannot be read ({error}). Run `ollama pull {name}`."
        ) from error
    if "adapter" in digests:
        raise UserError(f'The Ollama model "{name}" has an adapter. Use the model that it is FROM.')
    if "model" not in digests:
        raise UserError(
            f'The Ollama model "{name}" has no GGUF weights, as it is a cloud or MLX model. '
            "Pull another tag of it."
        )
    blob = blob_directory / Path(digests["model"].replace(":", "-")).name
    if not blob.is_file():
        raise UserError(f"{blob} is missing or unreadable. Run `ollama pull {name}`.")
    return blob
