"""Tiny models in the form that Ministral 3 and Qwen3.5 are published in."""

import json
import shutil

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

from lifemem_local.core.progress import Progress
from lifemem_local.models.language_model import load_language_model

MULTIMODAL_PREFIXES = {
    "ministral3": ("mistral3", "language_model.model."),
    "qwen3_5": ("qwen3_5", "model.language_model."),
}


def make_multimodal_checkpoint(model, family, directory, fp8=False):
    """With a vision tower, and in shards."""
    shutil.copytree(model.path, directory)
    kind, wrapper = MULTIMODAL_PREFIXES[family]
    stored = {"vision_tower.patch.weight": np.ones((2, 2), np.float32)}
    for name, weight in load_file(directory / "model.safetensors").items():
        name = name.replace("model.", wrapper)
        if name.startswith("lm_head") and family == "ministral3":
            name = f"language_model.{name}"
        stored[name] = weight
        if fp8 and "_proj" in name:
            stored[name] = (weight * 64).astype(ml_dtypes.float8_e4m3fn)
            stored[f"{name}_scale_inv"] = np.array(1 / 64, np.float32)
    (directory / "model.safetensors").unlink()
    shards = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(stored)}
    for shard in set(shards.values()):
        save_file({n: stored[n] for n in stored if shards[n] == shard}, directory / shard)
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    config = {
        "text_config": json.loads((directory / "config.json").read_text()),
        "vision_config": {},
    }
    config["model_type"] = kind
    if fp8:
        config["quantization_config"] = {"quant_method": "fp8"}
    (directory / "config.json").write_text(json.dumps(config))
    return load_language_model(str(directory), Progress())
