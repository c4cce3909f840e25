"""Models download at a pinned revision, as data only, and only complete copies are used."""

import errno
import json
import os
import shutil
import socket

import pytest
from huggingface_hub import constants

from lifemem_local.config.settings import Settings
from lifemem_local.core.errors import UserError
from lifemem_local.core.progress import Progress
from lifemem_local.methods.registry import list_hub_models
from lifemem_local.models.catalogue import RECOMMENDED_MODELS
from lifemem_local.models.download import (
    PINNED_REVISIONS,
    compute_model_hash,
    find_model_path,
    get_hub_directory,
    list_model_files,
    resolve_model,
)
from lifemem_local.models.language_model import load_language_model
from tests.inference.helpers import edit_json
from tests.models.hub import CHAT, ENCODER, MAIN_COMMIT, run_models_command
from tests.tiny_models import tiny_encoder

OTHER_COMMIT = "2" * 40


def test_oversized_timeouts_do_not_break_the_download(hub, monkeypatch):
    for setting in "HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT":
        monkeypatch.setattr(constants, setting, 1_500_000_000_000)
    assert resolve_model(CHAT, Progress()).content_hash == compute_model_hash(hub.directory / CHAT)


def test_only_data_files_are_downloaded(hub):
    for file_name in "pytorch_model.bin", "modeling_tiny.py":
        (hub.directory / ENCODER / file_name).write_text("not data")
    resolve_model(ENCODER, Progress())
    assert "model.safetensors" in hub.fetched
    assert not [name for name in hub.fetched if name.endswith((".bin", ".py"))]


def test_weights_of_an_unsupported_model_are_not_downloaded(hub):
    with pytest.raises(UserError, match='the architecture "bert"'):
        load_language_model(ENCODER, Progress())
    assert "config.json" in hub.fetched and "model.safetensors" not in hub.fetched


def test_every_default_model_is_pinned():
    names = {*list_hub_models(Settings()), *(entry.name for entry in RECOMMENDED_MODELS)}
    assert names <= PINNED_REVISIONS.keys()


@pytest.mark.parametrize("has_pinned_revision", [True, False])
def test_main_is_a_reported_fallback_for_the_pinned_revision(hub, monkeypatch, has_pinned_revision):
    monkeypatch.setitem(PINNED_REVISIONS, CHAT, OTHER_COMMIT)
    if has_pinned_revision:
        hub.commits.add(OTHER_COMMIT)
    result = run_models_command("download", CHAT)
    assert result.exit_code == 0
    assert find_model_path(CHAT).name == (OTHER_COMMIT if has_pinned_revision else MAIN_COMMIT)
    assert ("lacks the tested revision" in result.output) != has_pinned_revision


def test_snapshot_choice_after_main_has_moved(hub, monkeypatch):
    original = resolve_model(CHAT, Progress()).path
    newer = shutil.copytree(original, original.with_name(OTHER_COMMIT))
    (get_hub_directory(CHAT) / "refs" / "main").write_text(OTHER_COMMIT)
    assert find_model_path(CHAT) == newer
    with monkeypatch.context() as patch:
        patch.setitem(PINNED_REVISIONS, CHAT, MAIN_COMMIT)
        assert find_model_path(CHAT) == original
    (newer / "model.safetensors").unlink()
    assert find_model_path(CHAT) == original


@pytest.mark.parametrize("file_name", ["tokenizer.json", "1_Pooling/config.json"])
def test_a_model_without_a_required_file_is_incomplete(hub, file_name):
    snapshot = resolve_model(ENCODER, Progress()).path
    (snapshot / file_name).unlink()
    assert find_model_path(ENCODER) is None
    assert (resolve_model(ENCODER, Progress()).path / file_name).is_file()
    (hub.directory / ENCODER / file_name).unlink()
    with pytest.raises(UserError, match=f"has no {file_name}"):
        resolve_model(str(hub.directory / ENCODER), Progress())


def test_a_repository_without_a_tokenizer_is_rejected_before_its_weights(hub):
    (hub.directory / ENCODER / "tokenizer.json").unlink()
    (hub.directory / ENCODER / "vocab.json").write_text("{}")  # Unusable without merges.txt.
    with pytest.raises(UserError, match=r"has no tokenizer\.json"):
        resolve_model(ENCODER, Progress())
    assert "model.safetensors" not in hub.fetched


def test_older_tokenizer_files_are_downloaded_but_not_hashed(hub):
    source = hub.directory / ENCODER
    (source / "tokenizer.json").unlink()
    expected_hash = compute_model_hash(source)
    (source / "vocab.json").write_text("{}")
    (source / "merges.txt").write_text("a b")
    files = resolve_model(ENCODER, Progress())
    assert {"vocab.json", "merges.txt"} <= {file.name for file in list_model_files(files.path)}
    assert files.content_hash == expected_hash


def test_download_errors_name_their_cause(hub, monkeypatch):
    def fail_with_full_disk(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(UserError, match="Check the name"):
        resolve_model("tiny/absent", Progress())
    monkeypatch.setattr("lifemem_local.models.download.snapshot_download", fail_with_full_disk)
    with pytest.raises(UserError, match="Check the free space"):
        resolve_model(CHAT, Progress())
    with socket.socket() as closed:  # Bound, but not listening.
        closed.bind(("127.0.0.1", 0))
        hub.point_client_at(closed.getsockname()[1])
        result = run_models_command("download", CHAT)
    (message,) = result.output.splitlines()
    assert result.exit_code == 2 and "Check the connection" in message
    assert f"`lifemem models download {CHAT}`" in message


def add_module(directory, module_type):
    path = directory / "modules.json"
    path.write_text(
        json.dumps([*json.loads(path.read_text()), {"path": "2_Dense", "type": module_type}])
    )
    (directory / "2_Dense").mkdir()
    (directory / "2_Dense" / "pytorch_model.bin").touch()


def add_pickle_index(directory):
    (directory / "model.bin").touch()
    index = {"weight_map": {"weight": "model.bin"}}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda d: (d / "model.safetensors").rename(d / "pytorch_model.bin"), "can run code"),
        (add_pickle_index, "can run code"),
        (lambda d: add_module(d, "sentence_transformers.models.Dense"), "can run code"),
        (lambda d: add_module(d, "custom.Module"), "code of its own"),
        (lambda d: edit_json(d / "config.json", auto_map={"AutoModel": "a.B"}), "code of its own"),
        (lambda d: edit_json(d / "config.json", transformers_weights="a.bin"), "other weights"),
        (lambda d: (d / "adapter_config.json").touch(), "other weights"),
    ],
)
def test_code_and_pickles_are_rejected_before_loading(modify, message, tmp_path):
    modify(tiny_encoder(tmp_path))
    with pytest.raises(UserError, match=message):
        resolve_model(str(tmp_path), Progress())


def test_the_hash_depends_only_on_model_files(tmp_path):
    weights = tiny_encoder(tmp_path) / "model.safetensors"
    original_hash = compute_model_hash(tmp_path)
    (tmp_path / "README.md").write_text("Notes")
    assert compute_model_hash(tmp_path) == original_hash
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    assert compute_model_hash(tmp_path) != original_hash
