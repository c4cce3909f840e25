"""Finds and identifies a weights file, without importing torch."""

import hashlib
from pathlib import Path

from lifemem_local.core.errors import UserError

BUNDLED_WEIGHTS_PATH = Path(__file__).with_name("weights.safetensors")


def get_weights_path(setting: str) -> Path:
    """Return the file that `plus.item_model` names, or the bundled one if it is empty."""
    path = Path(setting).expanduser() if setting else BUNDLED_WEIGHTS_PATH
    if not path.is_file():
        raise UserError(f"plus.item_model names {path}, which is not a file.")
    return path


def hash_weights(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
