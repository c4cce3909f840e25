"""A base language model, validated as one that can be both trained and served."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from lifemem_local.core.errors import UserError
from lifemem_local.core.progress import Progress
from lifemem_local.models.cache import get_conversion_directory
from lifemem_local.models.download import read_json, resolve_model
lazy from lifemem_local.models.gguf_import import import_gguf

GGUF_ARCHITECTURES = {  # By Hugging Face `model_type`.
    "llama": "llama",
    "ministral3": "mistral3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_5_text": "qwen35",
}
REQUIRED_CONFIG_KEYS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "max_position_embeddings", "rms_norm_eps"),
)
ROPE_TYPES = ("default", "llama3", "yarn")
CONVERTED_GGUF = "model.gguf"


@dataclass(frozen=True, eq=False)
class LanguageModel:
    name: str
    path: Path  # A directory with config.json and the tokenizer.
    content_hash: str  # A hash of the model's files.
    config: dict[str, Any]  # In Hugging Face's format. For a multimodal model, its text_config.
    gguf: Path | None = None  # If the model came as a GGUF file, which keeps its quantization.

    @property
    def architecture(self) -> str:
        """llama.cpp's name for the model family."""
        return GGUF_ARCHITECTURES[self.config["model_type"]]

    @property
    def is_hybrid(self) -> bool:
        """Whether some layers keep a recurrent state instead of a KV cache."""
        return self.architecture == "qwen35"


def load_language_model(name: str, progress: Progress) -> LanguageModel:
    """Resolve `name` and read its configuration. The weights are hashed, but not loaded."""
    files = resolve_model(name, progress, partial(read_model_config, name))
    directory, gguf = files.path, None
    if files.path.is_file():
        directory, gguf = get_conversion_directory(files.content_hash) / "imported", files.path
        if not directory.exists():
            import_gguf(name, gguf, directory)
        if (directory / CONVERTED_GGUF).exists():
            gguf = directory / CONVERTED_GGUF
    return LanguageModel(
        name, directory, files.content_hash, read_model_config(name, directory), gguf
    )


def read_chat_template(model: LanguageModel) -> tuple[str, dict[str, str]]:
    """Return the template's source, and the special tokens that it may use, such as `bos_token`."""
    config = read_json(model.path / "tokenizer_config.json")
    file = model.path / "chat_template.jinja"
    source = file.read_text(encoding="utf-8") if file.is_file() else config.get("chat_template")
    if not isinstance(source, str):
        raise UserError(
            f'The model "{model.name}" has no chat template. Set model.name to its '
            'instruction-tuned version, whose name usually ends in "Instruct".'
        )
    return source, {
        name: token["content"] if isinstance(token, dict) else token
        for name in ("bos_token", "eos_token", "pad_token")
        if (token := config.get(name))
    }


def raise_unsupported_model(name: str, feature: str) -> NoReturn:
    raise UserError(
        f'The model "{name}" has {feature}, so it cannot be both trained and served. Set '
        "model.name to a Llama 3, SmolLM2, Ministral 3, Qwen2.5, Qwen3 or Qwen3.5 model."
    )


def read_model_config(name: str, directory: Path) -> dict[str, Any]:
    """Read and validate config.json, filling in `head_dim` and `rope_parameters` for old files."""
    stored = read_json(directory / "config.json")
    config = {"tie_word_embeddings": stored.get("tie_word_embeddings", False)}
    config |= stored.get("text_config", stored)
    if feature := _find_unsupported_feature(config, stored, directory / "tokenizer.json"):
        raise_unsupported_model(name, feature)
    for key in "quantization", "quantization_config":  # `load_weights` dequantises.
        config.pop(key, None)
    heads = config["num_attention_heads"]
    config["head_dim"] = config.get("head_dim") or config["hidden_size"] // heads
    config["num_key_value_heads"] = config.get("num_key_value_heads") or heads
    rope = {"rope_theta": config.get("rope_theta", 10_000.0)}
    if config["model_type"] == "qwen3_5_text":
        rope["partial_rotary_factor"] = config.get("partial_rotary_factor", 0.25)
        interval = config.get("full_attention_interval", 4)
        config["layer_types"] = config.get("layer_types") or [
            "linear_attention" if (layer + 1) % interval else "full_attention"
            for layer in range(config["num_hidden_layers"])
        ]
    rope |= config.get("rope_parameters") or config.get("rope_scaling") or {}
    if rope.setdefault("rope_type", rope.get("type", "default")) not in ROPE_TYPES:
        raise_unsupported_model(name, f'"{rope["rope_type"]}" position scaling')
    return config | {"rope_parameters": rope}


def _find_unsupported_feature(
    config: dict[str, Any], stored: dict[str, Any], tokenizer: Path
) -> str | None:
    if config.get("model_type") not in GGUF_ARCHITECTURES:
        return f'the architecture "{config.get("model_type")}"'
    if missing_keys := [key for key in REQUIRED_CONFIG_KEYS if key not in config]:
        return f"no {missing_keys[0]} in its config.json"
    if config.get("hidden_act", "silu") != "silu":
        return f'the activation "{config["hidden_act"]}"'
    quantization = stored.get("quantization") or stored.get("quantization_config") or {}
    # MLX's entry has a "mode", and may nest one entry for each module.
    for entry in quantization, *(v for v in quantization.values() if isinstance(v, dict)):
        method = entry.get("quant_method") or entry.get("mode", "affine")
        if method not in ("fp8", "affine"):
            return f'weights packed by "{method}" (use its original, or a GGUF file)'
    if config.get("use_sliding_window", config.get("sliding_window")):
        return "sliding-window attention"
    if not tokenizer.is_file():
        return "no tokenizer.json"
    if b'"ByteLevel"' not in tokenizer.read_bytes():
        return "a tokenizer that is not byte-level"
    return None
