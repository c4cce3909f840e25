"""Resolves a model name to local files, and downloads the model only if none are complete."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

lazy from huggingface_hub import (
    HfApi,
    constants,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    snapshot_download,
)
lazy from huggingface_hub.errors import GatedRepoError, HfHubHTTPError

from lifemem_local.core.errors import UserError
from lifemem_local.core.hashing import compute_cache_key
from lifemem_local.core.progress import Progress
from lifemem_local.models.cache import get_cache_directory, get_content_hash
from lifemem_local.models.ollama import find_ollama_model

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
# "owner/repository:file.gguf" or "owner/repository:Q4_K_M". Ollama writes "hf.co/" before them.
HUB_GGUF_NAME = re.compile(rf"(?:hf\.co/)?({HUB_NAME.pattern}):(\w[\w./+-]*)", re.ASCII)
# The commits of the default models with which the published results were measured.
PINNED_REVISIONS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "12fd25f77366fa6b3b4b768ec3050bf629380bac",
    "HuggingFaceTB/SmolLM2-360M-Instruct": "a10cc1512eabd3dde888204e902eca88bddb4951",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": "31b70e2e869a7173562077fd711b654946d38674",
    "sentence-transformers/all-MiniLM-L6-v2": "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli": "6f5cf0a2b59cabb106aca4c287eed12e357e90eb",
    "facebook/bart-large-mnli": "d7645e127eaf1aefc7862fd59a17a5aa8558b8ce",
}
MAX_TIMEOUT_SECONDS = 86_400  # A socket timeout above 2**31 ms raises OverflowError.
NOT_FOUND_STATUSES = (401, 403, 404)  # The hub answers 401 for a repository that does not exist.

# Only data files are downloaded, hashed or packed: no pickles and no code. The files that match
# these two lists define a model's hash, so adding a pattern invalidates users' adapters.
WEIGHT_PATTERNS = ("model*.safetensors", "[0-9]*_Dense/model.safetensors")
METADATA_PATTERNS = (
    "config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "vocab.txt",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "[0-9]*_*/config.json",
)
# Older tokenizer formats, needed only by a model with neither tokenizer.json nor vocab.txt.
BPE_FILES = ("vocab.json", "merges.txt")
SENTENCEPIECE_FILES = ("spm.model", "spiece.model", "sentencepiece.bpe.model", "tokenizer.model")


@dataclass(frozen=True)
class ModelFiles:
    name: str
    path: Path  # A directory or a GGUF file.
    content_hash: str  # A hash of the files' content, independent of their location.


def resolve_model(
    name: str, progress: Progress, validate_config: Callable[[Path], object] = lambda path: None
) -> ModelFiles:
    """Resolve a Hugging Face or Ollama name, or a path. A local model opens no connection.

    `validate_config(directory)` may raise before any weights are downloaded or hashed.
    """

    def validate(directory: Path) -> None:
        _reject_remote_code(name, directory)
        validate_config(directory)

    path = find_model_path(name)
    if path is None:
        path = (
            _download_model(name, progress, validate)
            if HUB_NAME.fullmatch(name)
            else _download_gguf(name, progress)
        )
    elif path.is_dir():
        validate(path)
    return ModelFiles(name, path, compute_model_hash(path))


def compute_model_hash(path: Path) -> str:
    if path.is_file():
        return compute_cache_key(get_content_hash(path))
    files = _match_files(path, (*METADATA_PATTERNS, *WEIGHT_PATTERNS))
    return compute_cache_key(
        {file.relative_to(path).as_posix(): get_content_hash(file) for file in files}
    )


def find_model_path(name: str) -> Path | None:
    """Return the model's path, or None for a Hugging Face name with no complete local copy."""
    path = Path(name).expanduser()
    if path.is_file():
        return path.resolve()
    if path.is_dir():
        if missing_file := find_missing_file(path):
            raise UserError(f"The model directory {path} has no {missing_file}.")
        return path.resolve()
    if HUB_NAME.fullmatch(name) and path.suffix.lower() != ".gguf":
        return next(find_cached_copies(name), None)
    if blob := find_ollama_model(name):
        return blob
    if match := HUB_GGUF_NAME.fullmatch(name):
        for snapshot in _list_snapshots(match[1]):
            if file_name := _select_gguf(list_gguf_files(snapshot), match[2]):
                return snapshot / file_name
        return None
    raise UserError(
        f'There is no model "{name}". Give a directory, a GGUF file, a name from `ollama list`, or '
        'a Hugging Face name such as "HuggingFaceTB/SmolLM2-1.7B-Instruct" or "OWNER/NAME:Q4_K_M".'
    )


def is_gguf_name(name: str) -> bool:
    """Whether the valid model name `name` refers to a GGUF file, even one not yet downloaded."""
    path = Path(name).expanduser()
    return path.is_file() or not (path.is_dir() or HUB_NAME.fullmatch(name))


def list_gguf_files(snapshot: Path) -> list[str]:
    files = (file for file in snapshot.rglob("*.gguf") if file.is_file())
    return sorted(file.relative_to(snapshot).as_posix() for file in files)


def find_cached_copies(name: str) -> Iterator[Path]:
    """Yield the complete local copies of a Hugging Face model, in order of preference."""
    candidates = (get_unpacked_directory(name), *_list_snapshots(name))
    return (directory for directory in candidates if not find_missing_file(directory))


def find_missing_file(directory: Path) -> str | None:
    """Describe the first required file that `directory` lacks. None if the model is complete."""
    if missing_file := _find_missing_metadata(directory):
        return missing_file
    dense_weights = [
        directory / module["path"] / "model.safetensors"
        for module in _read_modules(directory)
        if "Dense" in module["type"]
    ]
    safetensors_files = _match_files(directory, WEIGHT_PATTERNS)
    for file in (*list_weight_files(directory), *dense_weights):
        if file not in safetensors_files:
            return (
                f"{file.with_suffix('.safetensors').name} (weights under other names or in other "
                "formats are not loaded, as they can run code)"
            )
    return None


def list_model_files(directory: Path) -> list[Path]:
    """List the data files that are needed to load the model in `directory`."""
    return _match_files(directory, (*_get_metadata_patterns(directory), *WEIGHT_PATTERNS))


def list_weight_files(directory: Path) -> list[Path]:
    index = directory / "model.safetensors.index.json"
    if not index.is_file():
        return [directory / "model.safetensors"]
    return [directory / shard for shard in sorted(set(read_json(index)["weight_map"].values()))]


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read ({error}). Get the model again.") from error


def get_hub_cache() -> Path:
    return Path(constants.HF_HUB_CACHE)


def get_hub_directory(name: str) -> Path:
    return get_hub_cache() / f"models--{name.replace('/', '--')}"


def get_unpacked_directory(name: str) -> Path:
    return get_cache_directory("unpacked") / name


def _list_snapshots(repository: str) -> list[Path]:
    """List the pinned snapshot, that of `refs/main`, then the others from newest to oldest.

    Other programs share the hub cache, and may move `refs/main` to a snapshot with no weights.
    """
    main_ref = get_hub_directory(repository) / "refs" / "main"
    main_commit = main_ref.read_text().strip() if main_ref.is_file() else None
    return sorted(
        get_hub_directory(repository).glob("snapshots/*/"),
        key=lambda path: (
            path.name != PINNED_REVISIONS.get(repository),
            path.name != main_commit,
            -path.stat().st_mtime_ns,
        ),
    )


def _select_gguf(file_names: Iterable[str], selector: str) -> str | None:
    """Select by file name or by quantization. "x-Q4_K_M.gguf" precedes "x-UD-Q4_K_M.gguf"."""
    pattern = re.compile(rf"(?!.*mmproj).*[-._]{re.escape(selector)}\.gguf", re.IGNORECASE)
    matches = (name for name in file_names if name == selector or pattern.fullmatch(name))
    return min(matches, key=lambda name: (len(name), name), default=None)


def _download_gguf(name: str, progress: Progress) -> Path:
    repository, _, selector = name.removeprefix("hf.co/").partition(":")
    with _guard_hub_request(name):
        info = HfApi().model_info(repository, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    file_names = [
        file.rfilename for file in info.siblings or () if file.rfilename.endswith(".gguf")
    ]
    file_name = _select_gguf(file_names, selector)
    if file_name is None:
        raise UserError(
            f'{repository} has no single-part GGUF file for "{selector}". Its GGUF files are: '
            f"{', '.join(file_names) or 'none'}."
        )
    progress.note(f"Downloading {repository}:{file_name}. No survey data is sent.")
    with _guard_hub_request(name):
        return Path(hf_hub_download(repository, file_name, revision=info.sha))


def _download_model(name: str, progress: Progress, validate: Callable[[Path], None]) -> Path:
    """Download the weights last, so that a snapshot with weights has all its metadata."""
    with _guard_hub_request(name):
        revision = _choose_revision(name, progress)

    def download(patterns: tuple[str, ...]) -> Path:
        with _guard_hub_request(name):
            return Path(snapshot_download(name, revision=revision, allow_patterns=list(patterns)))

    directory = download(METADATA_PATTERNS)
    if (patterns := _get_metadata_patterns(directory)) != METADATA_PATTERNS:
        download(patterns)
    validate(directory)
    if not _find_missing_metadata(directory):
        progress.note(f"Downloading {name}. No survey data is sent.")
        directory = download((*patterns, *WEIGHT_PATTERNS))
    if missing_file := find_missing_file(directory):
        raise UserError(f'The model "{name}" has no {missing_file}. Choose another model.')
    return directory


def _choose_revision(name: str, progress: Progress) -> str:
    """Return the pinned commit if the server has it, else "main".

    Each request is a single attempt, whereas a download with no network retries for minutes.
    """

    def request_commit(revision: str) -> str | None:
        url = hf_hub_url(name, "config.json", revision=revision)
        return get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT).commit_hash

    if pinned := PINNED_REVISIONS.get(name):
        try:
            request_commit(pinned)
            return pinned
        except HfHubHTTPError as error:
            if error.response.status_code not in NOT_FOUND_STATUSES:
                raise
    main_commit = request_commit("main")
    if pinned not in (None, main_commit):
        progress.note(
            f"{constants.ENDPOINT} lacks the tested revision {pinned} of {name}, so its main "
            f"branch ({main_commit}) is used. Results may differ from the published ones."
        )
    return "main"


@contextmanager
def _guard_hub_request(name: str) -> Iterator[None]:
    """Cap the hub client's timeouts, and raise its errors as `UserError`."""
    # These constants hold the environment variables, and override the client's arguments.
    for setting in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        setattr(constants, setting, min(getattr(constants, setting), MAX_TIMEOUT_SECONDS))
    repository = name.removeprefix("hf.co/").partition(":")[0]
    retry = f"run `lifemem models download {name}`"
    try:
        yield
    except GatedRepoError as error:
        raise UserError(
            f'The model "{name}" needs its licence accepted: https://huggingface.co/{repository}. '
            f"Do that, run `hf auth login`, then {retry}."
        ) from error
    except Exception as error:  # Hub, HTTP and disk errors share no other base class.
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        if isinstance(error, HfHubHTTPError) and error.response.status_code in NOT_FOUND_STATUSES:
            remedy = f"Check the name and your access to it at {constants.ENDPOINT}"
        elif isinstance(error, OSError) and error.errno:
            remedy = f"Check the free space and permissions of {get_hub_cache()}"
        else:
            remedy = f"Check the connection to {constants.ENDPOINT}"
        raise UserError(
            f'The model "{name}" is not on this computer and could not be downloaded ({cause}). '
            f"{remedy}, then {retry}. Or copy it from another computer with `lifemem models pack`."
        ) from error


def _match_files(directory: Path, patterns: tuple[str, ...]) -> list[Path]:
    return sorted(
        file
        for file in (*directory.glob("*"), *directory.glob("[0-9]*/*"))
        if any(fnmatch(file.relative_to(directory).as_posix(), pattern) for pattern in patterns)
        and file.is_file()
    )


def _get_metadata_patterns(directory: Path) -> tuple[str, ...]:
    if _match_files(directory, ("tokenizer.json", "vocab.txt")):
        return METADATA_PATTERNS
    return (*METADATA_PATTERNS, *BPE_FILES, *SENTENCEPIECE_FILES)


def _find_missing_metadata(directory: Path) -> str | None:
    pooling_configs = [
        f"{module['path']}/config.json"
        for module in _read_modules(directory)
        if "Pooling" in module["type"]
    ]
    for file_name in ("config.json", *pooling_configs):
        if not (directory / file_name).is_file():
            return file_name
    # Without these files transformers builds an empty tokenizer, and raises no error.
    has_tokenizer = _match_files(directory, ("tokenizer.json", "vocab.txt", *SENTENCEPIECE_FILES))
    if not has_tokenizer and len(_match_files(directory, BPE_FILES)) < len(BPE_FILES):
        return "tokenizer.json or other tokenizer files"
    return None


def _read_modules(directory: Path) -> list[dict[str, str]]:
    """Read the module list of a sentence-transformers model. Other models have none."""
    path = directory / "modules.json"
    return read_json(path) if path.is_file() else []


def _reject_remote_code(name: str, directory: Path) -> None:
    """Loaded without its custom code, a model would fail or silently give different outputs."""
    config = read_json(directory / "config.json")
    module_types = [module["type"] for module in _read_modules(directory)]
    if "auto_map" in config or any(
        not module_type.startswith("sentence_transformers.") for module_type in module_types
    ):
        raise UserError(
            f'The model "{name}" needs code of its own, which is never run. Choose another model.'
        )
    if "transformers_weights" in config or (directory / "adapter_config.json").exists():
        raise UserError(
            f'The model "{name}" points to other weights, which are never loaded. Merge it into '
            "one model, saved as safetensors."
        )
