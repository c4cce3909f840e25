"""Lists and removes local models, and packs them for transfer to an offline computer."""

import json
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

lazy from huggingface_hub import DeleteCacheStrategy, scan_cache_dir

from lifemem_local.core.errors import UserError, format_suggestion
from lifemem_local.core.files import write_atomically
from lifemem_local.core.progress import Progress
from lifemem_local.models.cache import (
    compute_sha256,
    create_cache_entry,
    get_cache_directory,
    get_conversion_directory,
)
from lifemem_local.models.download import (
    HUB_NAME,
    compute_model_hash,
    find_cached_copies,
    find_missing_file,
    find_model_path,
    get_hub_cache,
    get_hub_directory,
    get_unpacked_directory,
    list_gguf_files,
    list_model_files,
    read_json,
    resolve_model,
)
from lifemem_local.models.ollama import find_ollama_model, list_ollama_names

MANIFEST = "lifemem-models.json"


@dataclass(frozen=True)
class InstalledModel:
    name: str
    kind: str  # The `model_type` in config.json.
    size: int  # Bytes.
    path: Path


def list_installed_models() -> list[InstalledModel]:
    """List the complete Hugging Face and Ollama models, whichever program downloaded them."""
    names = {"/".join(path.name.split("--")[1:]) for path in get_hub_cache().glob("models--*")}
    names |= {f"{p.parent.name}/{p.name}" for p in get_cache_directory("unpacked").glob("*/*/")}
    models = []
    gguf_files: dict[str, Path] = {}
    for name in sorted(names):
        if HUB_NAME.fullmatch(name) and (path := next(find_cached_copies(name), None)):
            model_type = read_json(path / "config.json").get("model_type", "")
            models.append(InstalledModel(name, model_type, sum(_stat_sizes([path]).values()), path))
        snapshots = get_hub_directory(name).glob("snapshots/*/")
        gguf_files |= {f"{name}:{f}": s / f for s in snapshots for f in list_gguf_files(s)}
    for name in list_ollama_names():
        with suppress(UserError):  # It has no usable weights.
            if blob := find_ollama_model(name):
                gguf_files[name] = blob
    return models + [
        InstalledModel(name, "gguf", path.stat().st_size, path) for name, path in gguf_files.items()
    ]


def measure_conversion_bytes() -> int:
    return sum(_stat_sizes([get_cache_directory("converted")]).values())


def list_removable_paths(name: str) -> list[Path]:
    """List the cached files of a model and its conversions, never the user's or Ollama's files."""
    if HUB_NAME.fullmatch(name) and not Path(name).exists():
        paths = [get_unpacked_directory(name), get_hub_directory(name)]
        copies = list(find_cached_copies(name))
    else:
        copies = [path] if (path := find_model_path(name)) else []
        is_download = not Path(name).exists() and path and path.is_relative_to(get_hub_cache())
        paths = copies.copy() if is_download else []
    paths += {get_conversion_directory(compute_model_hash(copy)) for copy in copies}
    if existing := [path for path in paths if path.exists()]:
        return existing
    suggestion = format_suggestion(name, (model.name for model in list_installed_models()))
    raise UserError(f'Nothing is cached for "{name}".{suggestion} See `lifemem models list`.')


def remove_model_paths(paths: Sequence[Path]) -> int:
    """Delete `paths` and return the number of bytes freed."""
    sizes, hub_cache = _stat_sizes(paths), get_hub_cache().resolve()
    # Xet downloads are stored in a blob directory that all repositories share. The hub's own
    # deletion also removes those blobs, unless another repository refers to them.
    repositories = [hub_cache / p.name for p in paths if p.parent.resolve() == hub_cache]
    DeleteCacheStrategy(
        expected_freed_size=0,
        blobs=frozenset(),
        refs=frozenset(),
        repos=frozenset(repositories),
        snapshots=frozenset(),
        cache_dir=hub_cache,
    ).execute()
    if files := {path.parent.resolve() / path.name for path in paths if path.is_file()}:
        cache = scan_cache_dir(hub_cache)
        cached = (f for repo in cache.repos for revision in repo.revisions for f in revision.files)
        cache.delete_files(*(file for file in cached if file.file_path in files)).execute()
    for path in paths:
        if path.is_dir():  # Includes a repository whose deletion error was only logged.
            shutil.rmtree(path)
    return sum(size for file, size in sizes.items() if not file.exists())


def pack_models(names: Sequence[str], pack_directory: Path, progress: Progress) -> None:
    """Copy models into `pack_directory`, and add their checksums to its manifest."""
    for name in names:
        if not HUB_NAME.fullmatch(name) or Path(name).exists():
            raise UserError(f'"{name}" is a directory or a GGUF file. Copy it yourself.')
    manifest_path = pack_directory / MANIFEST
    manifest = read_json(manifest_path) if manifest_path.exists() else {}
    for name in names:
        source = resolve_model(name, progress).path
        manifest[name] = _copy_model(source, pack_directory / name, f"Packing {name}", progress)
        with write_atomically(manifest_path, 0o666) as temporary_path:
            temporary_path.write_text(json.dumps(manifest, indent=1))


def unpack_models(pack_directory: Path, progress: Progress) -> list[str]:
    """Install each packed model whose files match their checksums. Return the models' names."""
    manifest_path = pack_directory / MANIFEST
    if not manifest_path.is_file():
        raise UserError(
            f"{pack_directory} has no {MANIFEST}. Give the directory from `lifemem models pack`."
        )
    manifest = read_json(manifest_path)
    for name, expected in manifest.items():
        if not HUB_NAME.fullmatch(name) or not isinstance(expected, dict) or not expected:
            raise UserError(f'{manifest_path}: "{name}" is not a model. Pack the models again.')
        source, target = pack_directory / name, get_unpacked_directory(name)
        with create_cache_entry(target) as temporary_path:
            if temporary_path:
                actual = _copy_model(source, temporary_path, f"Unpacking {name}", progress)
                if mismatches := sorted(actual.items() ^ expected.items()):
                    raise UserError(
                        f"{source / mismatches[0][0]} is missing or has changed since it was "
                        "packed. Copy the directory again."
                    )
                if missing_file := find_missing_file(temporary_path):
                    raise UserError(f"{source} has no {missing_file}. Pack the model again.")
            elif _compute_checksums(target) != expected:
                raise UserError(
                    f'Another version of "{name}" is installed. To replace it, first run '
                    f"`lifemem models remove {name}`. Adapters trained on it will be stale."
                )
    return list(manifest)


def _copy_model(source: Path, target: Path, title: str, progress: Progress) -> dict[str, str]:
    """Copy only a model's data files, and return the copies' checksums."""
    files = list_model_files(source)
    target.mkdir(parents=True, exist_ok=True)
    with progress.stage(title, len(files)) as advance:
        for file in files:
            with write_atomically(target / file.relative_to(source), 0o666) as temporary_path:
                shutil.copyfile(file, temporary_path)
            advance(1)
    return _compute_checksums(target)


def _compute_checksums(directory: Path) -> dict[str, str]:
    files = list_model_files(directory)
    return {file.relative_to(directory).as_posix(): compute_sha256(file) for file in files}


def _stat_sizes(paths: Iterable[Path]) -> dict[Path, int]:
    """Map each file under `paths`, with symbolic links resolved, to its size in bytes."""
    files = (file for path in paths for file in (path, *path.rglob("*")))
    return {file.resolve(): file.stat().st_size for file in files if file.is_file()}
