"""Full disks, read-only disks, corrupt database pages and damaged adapters are reported."""

import errno
import multiprocessing
import os
import resource
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, chdir, closing, contextmanager
from pathlib import Path

import apsw
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from lifemem_local import RunError, Study, UserError
from lifemem_local.cli.main import lifemem
from lifemem_local.core.errors import translate_storage_errors
from lifemem_local.export.tables import TABLE_SUFFIXES, Table, write_table
from lifemem_local.inference.adapter_file import is_adapter_intact
from lifemem_local.models.gguf_file import Tensor, read_gguf, write_gguf
from lifemem_local.storage.database import Store
from lifemem_local.storage.output_files import stage_output_files
from tests.studies import RecordingProgress, read_output_tables, run_cli

PAGE_BYTES = 4096
WAL_INDEX_BYTES = 32768  # SQLite needs this much free space to open a database.
WRITING_COMMANDS = [
    "init {inputs}/panel.csv --id id --wave year --out drafted",
    "init --template add-health --out drafted",
    "reword {inputs}/study.toml --out wording.csv",
    "run {inputs}/study.toml --out new",
    "run {inputs}/study.toml --out run --seed 7",
    "sweep {inputs}/study.toml --set memory.top_k=1,2 --out new",
    "report run",
    "ask run nurse Happy? --option Yes --option No",
    "poll run questions.csv --method lifemem",
    "new run clerk --profile Clerk",
    "remember run nurse Retired",
    "train run",
    "export run --format csv",
    "export run --format stata",
    "export run --format sqlite",
    "export run --respondent {respondent} --method lifemem --format gguf",
    "export run --respondent {respondent} --method lifemem --format peft",
    "export run --respondent {respondent} --method lifemem --format mlx",
    "forget run {respondent} --yes",
    "prune run --yes",
    "models pack repacked tiny/chat",
    "models unpack pack",
]


@contextmanager
def limit_file_size(byte_count):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def write_zeros(path, offset, byte_count):
    with path.open("rb+") as file:
        file.seek(offset)
        file.write(bytes(byte_count))


def run_mount(*arguments):
    subprocess.run(["mount", *arguments], check=True, capture_output=True)


def enter_mount_namespace(directory):
    """Return whether this process can now mount a tmpfs that no other process sees."""
    try:
        os.unshare(os.CLONE_NEWNS)
        run_mount("--make-rprivate", "/")
        run_mount("-t", "tmpfs", "tmpfs", directory)
    except AttributeError, OSError, subprocess.CalledProcessError:
        return False
    return True


def run_on_faulty_disk(arguments, template, directory, fault):
    """Run a command in a tmpfs copy of `template`. Return its result and the damaged paths."""
    run_mount("-t", "tmpfs", "-o", "size=32m", "tmpfs", directory)
    shutil.copytree(template, directory, dirs_exist_ok=True)
    os.environ["LIFEMEM_CACHE"] = str(template.parent / "cache")
    if "unpack" in arguments:
        os.environ["LIFEMEM_CACHE"] = str(directory / "cache")
    if fault == "read-only":
        run_mount("-o", "remount,ro", directory)
    else:
        spare_bytes = WAL_INDEX_BYTES if "run" in arguments else 0
        (directory / "filler").write_bytes(bytes(shutil.disk_usage(directory).free - spare_bytes))
    with chdir(directory):
        result = CliRunner().invoke(lifemem, arguments, catch_exceptions=False)
    damaged_paths = [
        path
        for path in directory.rglob("*")
        if path.is_file()
        and not path.name.startswith(("filler", "study.db"))
        and not path.name.endswith("lock")
        and not is_same_file(path, template / path.relative_to(directory))
    ]
    subprocess.run(["umount", "--lazy", directory], check=True)
    return result.exit_code, result.stderr, damaged_paths


def is_same_file(path, original):
    return original.exists() and original.read_bytes() == path.read_bytes()


@pytest.fixture(scope="module")
def namespace_process(tmp_path_factory):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.pipeline.preload"])
    with ProcessPoolExecutor(1, context) as executor:
        if not executor.submit(enter_mount_namespace, tmp_path_factory.mktemp("probe")).result():
            pytest.skip("Mounting a tmpfs requires Linux and CAP_SYS_ADMIN.")
        yield executor


@pytest.fixture(scope="module")
def template(finished, models, tmp_path_factory):
    """A directory in which each of WRITING_COMMANDS has something to write."""
    root = tmp_path_factory.mktemp("faulty")
    directory = root / "template"
    shutil.copytree(finished[1], directory / "run")
    shutil.copytree(os.environ["LIFEMEM_CACHE"], root / "cache")
    shutil.copytree(models / "chat", root / "cache/unpacked/tiny/chat")
    (directory / "questions.csv").write_text("variable,question,values\nq,Happy?,1=Yes|0=No\n")
    with pytest.MonkeyPatch.context() as patch, Study.open(directory / "run") as study:
        patch.setenv("LIFEMEM_CACHE", str(root / "cache"))
        Study.pack_models(directory / "pack", "tiny/chat")
        study.new("nurse", "A nurse")
        study.remember("nurse", "You moved")
    # An adapter that no run uses, for `prune`.
    shutil.copy(next(directory.glob("run/adapters/*")), directory / f"run/adapters/{0:032}.gguf")
    return directory


@pytest.mark.parametrize("fault", ["full", "read-only"])
@pytest.mark.parametrize("command_line", WRITING_COMMANDS)
def test_faulty_disk_is_reported_and_leaves_no_partial_file(
    namespace_process, template, study, person, tmp_path, command_line, fault
):
    arguments = [a.format(inputs=study.parent, respondent=person) for a in command_line.split()]
    exit_code, stderr, damaged_paths = namespace_process.submit(
        run_on_faulty_disk, arguments, template, tmp_path, fault
    ).result()
    assert exit_code in (1, 2), stderr
    assert fault in stderr.partition("Error: ")[2].replace(str(tmp_path), "").lower()
    assert not damaged_paths


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="Requires /dev/full.")
@pytest.mark.parametrize("command_line", ["events study.toml", "--help"])
def test_full_stdout_is_reported_once(study, command_line):
    with Path("/dev/full").open("wb") as stdout:
        result = subprocess.run(
            [sys.executable, "-m", "lifemem_local.cli", *command_line.split()],
            cwd=study.parent,
            stdout=stdout,
            stderr=subprocess.PIPE,
            text=True,
        )
    assert result.returncode == 1
    (message,) = result.stderr.splitlines()
    assert message.startswith("Error: ") and "full" in message


@pytest.mark.parametrize("table_format", TABLE_SUFFIXES)
def test_table_write_fails_at_any_offset_and_keeps_the_old_file(tmp_path, table_format):
    frame = pd.DataFrame({"code": ["1", "2"] * 200, "text": "words", "share": 0.25})
    table = Table(frame, value_labels={"code": {"1": "Yes", "2": "No"}})
    path = write_table(table, table_format, tmp_path / "table")
    expected = path.read_bytes()
    for limit in [*range(0, len(expected), 997), *range(len(expected) - 40, len(expected), 3)]:
        with pytest.raises(RunError, match="full"), limit_file_size(limit):
            write_table(table, table_format, tmp_path / "table")
        assert path.read_bytes() == expected
    assert list(tmp_path.iterdir()) == [path]


def test_failed_move_to_another_disk_keeps_the_old_file(tmp_path, monkeypatch):
    replace, path = os.replace, tmp_path / "export/answers.csv"

    def replace_within_directory(source, destination):
        if Path(source).parent != Path(destination).parent:
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        replace(source, destination)

    def export_answers(content, max_byte_count):
        with ExitStack() as stack, stage_output_files(store) as staging_directory:
            (staging_directory / "export").mkdir()
            (staging_directory / "export/answers.csv").write_bytes(content)
            stack.enter_context(limit_file_size(max_byte_count))

    monkeypatch.setattr(os, "replace", replace_within_directory)
    monkeypatch.setattr(os, "rename", replace_within_directory)
    with closing(Store(tmp_path / "study.db")) as store:
        export_answers(b"old", 1_000_000)
        with pytest.raises(RunError, match="full"), translate_storage_errors():
            export_answers(bytes(2_000_000), 1_000_000)
    assert list(path.parent.iterdir()) == [path]
    assert (path.stat().st_size, path.stat().st_mode & 0o777) == (len(b"old"), 0o600)


def test_gguf_write_fails_at_any_offset(tmp_path):
    tensors = {name: Tensor.of(np.ones((8, 32), np.float32)) for name in "ab"}
    path = tmp_path / "model.gguf"
    write_gguf(path, "llama", {}, tensors)
    for limit in range(0, path.stat().st_size, 31):
        with pytest.raises(OSError, match="too large"), limit_file_size(limit):
            write_gguf(path, "llama", {}, tensors)


def test_python_api_raises_run_error_on_a_full_disk(run):
    with Study.open(run) as study:
        study.new("nurse", "A nurse")
        assert study.remember("nurse", "You moved") == 1
        with pytest.raises(RunError, match="full"), limit_file_size(0):
            study.remember("nurse", "You married")
        assert study.remember("nurse", ["You moved", "You married"]) == 1


@pytest.mark.parametrize("table", ["facts", "columns", "questions", "derived"])
def test_corrupt_database_page_is_reported(run, table):
    with closing(apsw.Connection(str(run / "study.db"))) as connection:
        page = connection.execute("SELECT rootpage FROM sqlite_schema WHERE name = ?", [table]).get
    write_zeros(run / "study.db", (page - 1) * PAGE_BYTES, PAGE_BYTES)
    assert "study.db is damaged" in run_cli("report", run, code=2).stderr
    with pytest.raises(UserError, match="damaged"), Study.open(run) as study:
        study.tables()
    assert Study.doctor(run)["fix"].str.contains("study.db is damaged").any()


def test_zeroed_bytes_inside_a_stored_array_are_reported(tmp_path):
    """SQLite checks the structure of its pages, but not their payload."""
    path, values = tmp_path / "study.db", np.arange(1.0, 100.0)
    with closing(Store(path)) as store:
        store.save("key", "answers", {"values": values}, "everyone")
    write_zeros(path, path.read_bytes().index(values.tobytes()), 16)
    with pytest.raises(apsw.CorruptError, match="checksum"), closing(Store(path)) as store:
        store.load("key")


def test_doctor_finds_damaged_adapters_and_run_retrains_them(study, run):
    paths = sorted(run.glob("adapters/*.gguf"))
    expected_adapters, expected_tables = (
        [path.read_bytes() for path in paths],
        read_output_tables(run),
    )
    byte_count = len(expected_adapters[0])
    os.truncate(paths[1], byte_count - 100)
    os.truncate(paths[2], 0)
    write_zeros(paths[3], byte_count - 200, 8)

    details = Study.doctor(run)["detail"]
    assert [path for path in paths if f"{path} is damaged" in list(details)] == paths[1:4]
    recorder = RecordingProgress()
    Study(study, progress=recorder).run(run)
    assert recorder.total("Training adapters") == 3
    assert [path.read_bytes() for path in paths] == expected_adapters
    assert read_output_tables(run) == expected_tables


@pytest.mark.parametrize("has_checksum", [True, False], ids=["checksum", "format 1"])
def test_adapter_with_a_zeroed_sector_or_missing_tail_is_not_intact(run, has_checksum):
    original = next(run.glob("adapters/*.gguf"))
    metadata, tensors = read_gguf(original)
    path = shutil.copy(original, run / "copy.gguf")
    if not has_checksum:
        format1_keys = "general.type", "adapter.type", "adapter.lora.alpha", "lifemem.base_identity"
        write_gguf(path, "llama", {key: metadata[key] for key in format1_keys}, tensors)
    content = path.read_bytes()
    assert is_adapter_intact(path)
    for offset in range(0, len(content) - 512, 512):
        path.write_bytes(content)
        write_zeros(path, offset, 512)
        assert not is_adapter_intact(path)
        path.write_bytes(content[:offset])
        assert not is_adapter_intact(path)
