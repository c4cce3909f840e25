"""Commands change only the files that lifemem wrote."""

import stat
from contextlib import closing

import apsw
import pandas as pd
import pytest

from lifemem_local import Study, UserError
from tests.studies import list_adapter_files, run_cli

POLL = pd.DataFrame({"variable": ["q"], "question": ["Do you sing?"], "values": ["1=Yes|2=No"]})
USER_FILES = (
    ".lock",
    "thesis.partial",
    "answers.csv.partial",
    "export/report.docx",
    "export/metrics.R",
    "export/charts/figure.svg",
    "export/analysis/answers.csv",
    "polls/draft.partial",
    "adapters/my-lora.gguf",
    f"adapters/{'0' * 32}.gguf",
    "adapters/old/weights.gguf",
)


def write_user_files(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text("user data")
        (directory / name).chmod(0o644)


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def assert_unchanged(directory, names):
    for name in names:
        assert ((directory / name).read_text(), get_mode(directory / name)) == ("user data", 0o644)


def list_exports(directory):
    return {path for path in directory.glob("export/**") if path.is_file()}


def test_no_command_changes_a_users_file(study, run, person):
    write_user_files(run, USER_FILES)
    user_exports = list_exports(run)
    with Study(study) as opened:
        opened.run(run, methods="uniform", seed=1)
        opened.export("csv")
        opened.run(run, methods="uniform", seed=2)
        assert list_exports(run) == user_exports
        assert len(opened.prune()) == 4 * 3
        opened.export("csv")
        opened.forget(person)
    assert list_exports(run) == user_exports
    assert_unchanged(run, USER_FILES)


def test_forget_deletes_exports_that_predate_the_manifest(run, person):
    with Study.open(run) as study:
        study.poll(POLL)
        study.export("csv", "parquet", "stata", "spss")
        study.export("gguf", "peft", "mlx", respondent=person, method="lifemem")
    for path in [*run.glob("export/shares-*"), *run.glob("export/gaps-*")]:
        path.unlink()  # 0.1.0 did not write these.
    with closing(apsw.Connection(str(run / "study.db"))) as connection:
        connection.execute("DELETE FROM facts WHERE name = 'output_files'")
    write_user_files(run, ["export/charts/shares-1-health.svg", "export/answers.csv.partial"])
    write_user_files(run, ["export/metrics.R", "export/charts/figure.svg"])
    run_cli("forget", run, person, "--yes")
    assert list_exports(run) == {run / "export/metrics.R", run / "export/charts/figure.svg"}
    assert person not in (run / "polls/poll.csv").read_text()


@pytest.mark.parametrize("name", ["export/metrics.csv", "export", "sweep.svg"])
def test_users_file_with_an_output_name_is_not_overwritten(study, run, name):
    write_user_files(run, [name])
    arguments = ["export", run, "--format", "csv"]
    if name == "sweep.svg":
        arguments = ["sweep", study, "--out", run, "--set", "design.seed=0"]
    assert f"{run / name} was not written by lifemem" in run_cli(*arguments, code=2).stderr
    assert_unchanged(run, [name])


def test_symbolic_link_targets_are_not_changed(run, tmp_path):
    write_user_files(tmp_path, ["shared/notes.txt"])
    (tmp_path / "shared").chmod(0o755)
    (run / "export").symlink_to(tmp_path / "shared")
    run_cli("export", run, "--format", "csv")
    assert get_mode(tmp_path / "shared/answers.csv") == 0o600
    (run / "report.html").unlink()
    (run / "report.html").symlink_to(tmp_path / "shared/notes.txt")
    assert "would overwrite" in run_cli("report", run, code=2).stderr
    assert get_mode(tmp_path / "shared") == 0o755
    assert_unchanged(tmp_path, ["shared/notes.txt"])


def test_existing_directory_keeps_its_mode(tmp_path):
    tmp_path.chmod(0o775)
    (tmp_path / "study.db").touch(0o644)
    run_cli("new", tmp_path, "nurse", "--profile", "A nurse")
    assert get_mode(tmp_path) == 0o775
    assert {get_mode(path) for path in tmp_path.iterdir()} == {0o600}


def test_empty_database_does_not_allow_overwriting(study, tmp_path):
    (tmp_path / "study.db").touch()
    write_user_files(tmp_path, ["answers.csv"])
    with pytest.raises(UserError, match="would overwrite"):
        Study(study).run(tmp_path, methods="uniform")
    assert_unchanged(tmp_path, ["answers.csv"])


def test_prune_keeps_the_runs_adapters_after_training(run, person):
    adapters_before = list_adapter_files(run)
    with Study.open(run) as study:
        study.remember(person, "You moved to the coast", wave=2001)
        study.train(person)
        assert study.prune() == []
    assert len(list_adapter_files(run)) == len(adapters_before) + 3
