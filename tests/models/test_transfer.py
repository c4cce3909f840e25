"""Models are listed, packed, unpacked and removed with no network connection."""

import json
import shutil

import pytest
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store

from lifemem_local.core.formatting import format_bytes
from lifemem_local.models.cache import create_cache_entry, get_conversion_directory
from lifemem_local.models.download import compute_model_hash, find_model_path, get_hub_cache
from tests.models.hub import CHAT, ENCODER, run_models_command


@pytest.fixture
def downloaded(hub, monkeypatch):
    """Downloads both models, after which any connection fails the test."""
    (hub.directory / "fork").symlink_to("tiny")
    assert run_models_command("download", CHAT, ENCODER, "fork/chat").exit_code == 0
    for function in "getaddrinfo", "socket.connect":
        monkeypatch.setattr(f"socket.{function}", lambda *_: pytest.fail("Unexpected connection."))


def test_pack_unpack_list_and_remove(downloaded, use_empty_caches, tmp_path):
    pack, model_hash = tmp_path / "pack", compute_model_hash(find_model_path(CHAT))
    assert run_models_command("download", CHAT).exit_code == 0
    study = tmp_path / "study.toml"
    study.write_text(
        '[data]\nfiles = ["study.toml"]\nid = "id"\n[design]\nmethods = ["lifemem"]\n'
        f'[model]\nname = "{CHAT}"\n[memory]\nencoder = "{ENCODER}"\n'
    )
    assert run_models_command("pack", pack, "--study", study).exit_code == 0

    use_empty_caches("offline")
    assert CHAT not in run_models_command().output
    for _ in range(2):
        assert run_models_command("unpack", pack).exit_code == 0
    assert {CHAT, ENCODER} <= set(run_models_command("list").output.split())
    assert compute_model_hash(find_model_path(CHAT)) == model_hash
    get_conversion_directory(model_hash).mkdir(parents=True)
    assert run_models_command("remove", CHAT).exit_code == 1  # Not confirmed.
    assert find_model_path(CHAT)
    assert run_models_command("remove", CHAT, "--yes").exit_code == 0
    assert find_model_path(CHAT) is None and find_model_path(ENCODER)
    assert not get_conversion_directory(model_hash).exists()
    assert f'Did you mean "{ENCODER}"' in run_models_command("remove", "tiny/encodr").output


def test_remove_frees_shared_blobs_once_no_model_refers_to_them(downloaded):
    for name in CHAT, "fork/chat":  # As the client stores Xet downloads.
        blob = (find_model_path(name) / "model.safetensors").resolve()
        size = blob.stat().st_size
        assert publish_blob_to_shared_store(
            blob_path=str(blob), xet_hash="a" * 64, cache_dir=get_hub_cache(), expected_size=size
        )
    shared_blob = blob.resolve()
    fork_hash = compute_model_hash(find_model_path("fork/chat"))
    assert run_models_command("remove", CHAT, "--yes").exit_code == 0
    assert compute_model_hash(find_model_path("fork/chat")) == fork_hash
    size_before = measure_cache_bytes()
    result = run_models_command("remove", "fork/chat", "--yes")
    assert not shared_blob.exists() and find_model_path(ENCODER)
    assert f"freeing {format_bytes(size_before - measure_cache_bytes())}" in result.output


def measure_cache_bytes():
    return sum(
        f.stat().st_size for f in get_hub_cache().rglob("*") if f.is_file(follow_symlinks=False)
    )


def test_a_damaged_pack_installs_nothing(downloaded, use_empty_caches, tmp_path):
    pack = tmp_path / "pack"
    run_models_command("pack", pack, CHAT)
    use_empty_caches("offline")
    weights = pack / CHAT / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    result = run_models_command("unpack", pack)
    assert result.exit_code == 2 and str(weights) in result.output
    assert find_model_path(CHAT) is None
    (pack / "lifemem-models.json").write_text(json.dumps({"../up": {"config.json": ""}}))
    assert "is not a model" in run_models_command("unpack", pack).output
    assert "lifemem models pack" in run_models_command("unpack", tmp_path).output


def test_removing_a_users_model_deletes_only_conversions(get_model, use_empty_caches, tmp_path):
    use_empty_caches("laptop")
    directory = shutil.copytree(get_model().path, tmp_path / "model")
    conversions = get_conversion_directory(get_model().content_hash)
    conversions.mkdir(parents=True)
    assert run_models_command("remove", directory, "--yes").exit_code == 0
    assert compute_model_hash(directory) == get_model().content_hash
    assert not conversions.exists()


def test_an_interrupted_cache_entry_is_recreated(tmp_path):
    path = tmp_path / "model.gguf"
    with pytest.raises(KeyboardInterrupt), create_cache_entry(path) as temporary_path:
        temporary_path.write_text("partial")
        raise KeyboardInterrupt
    for text in "complete", "ignored":
        with create_cache_entry(path) as temporary_path:
            if temporary_path:
                temporary_path.write_text(text)
    assert path.read_text() == "complete"
