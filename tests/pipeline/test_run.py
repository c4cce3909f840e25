import stat
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from lifemem_local import Study, UserError
from lifemem_local.methods.registry import METHODS, is_baseline
from lifemem_local.storage.run_directory import lock_run_directory
from tests.studies import (
    RecordingProgress,
    generate_panel_frame,
    list_adapter_files,
    read_output_tables,
    run_cli,
    write_study,
)


def rerun(study, run_directory, **changes):
    progress = RecordingProgress()
    dotted = {key.replace("__", "."): value for key, value in changes.items()}
    Study(study, changes=dotted, progress=progress).run(run_directory)
    return progress


def test_tables_have_the_documented_columns_and_the_real_answers(run):
    answers, probabilities, metrics = (pd.read_csv(run / name) for name in read_output_tables(run))
    assert ",".join(answers) == "method,respondent,wave,question,human,greedy,sampled"
    assert ",".join(probabilities) == "method,respondent,wave,question,option,probability"
    assert ",".join(metrics) == "method,decoding,metric,value,low,high"
    assert list(answers["method"].unique()) == ["profile", "lifemem", "lifemem-plus", "uniform"]
    assert len(answers) == 4 * 4 * 3 * 2
    truth = generate_panel_frame().set_index(["id", "year"])
    assert all(
        truth.at[(a.respondent, a.wave), a.question] == a.human for a in answers.itertuples()
    )
    cells = probabilities.groupby(["method", "respondent", "wave", "question"], sort=False)[
        "probability"
    ]
    assert np.allclose(cells.sum(), 1)
    assert probabilities["option"][cells.idxmax()].tolist() == answers["greedy"].tolist()


def test_a_second_run_does_no_work_and_gives_the_same_tables(study, run):
    before = read_output_tables(run), list_adapter_files(run)
    assert [title for title, _ in rerun(study, run).stages] == ["Scoring and reporting"]
    assert (read_output_tables(run), list_adapter_files(run)) == before


def test_added_methods_share_adapters_and_leave_earlier_answers_alone(study, run):
    before, adapters = read_output_tables(run)["probabilities.csv"], list_adapter_files(run)
    progress = rerun(study, run, design__methods="all")
    assert progress.total("Training adapters") == 0
    assert list_adapter_files(run) == adapters
    assert set(before.splitlines()) < set(read_output_tables(run)["probabilities.csv"].splitlines())
    ran = set(pd.read_csv(run / "metrics.csv")["method"])
    assert ran == {name for name in METHODS if not is_baseline(name)} | {"uniform"}


def test_the_report_records_every_method_and_model_behind_it(study, run):
    rerun(study, run, design__methods="direct")
    page = (run / "report.html").read_text(encoding="utf-8")
    assert "profile, lifemem, lifemem-plus, uniform, direct" in page
    assert "Model hash" in page and "Encoder hash" in page


def test_a_new_wave_trains_only_that_wave(models, run, tmp_path):
    panel, run_directory = generate_panel_frame(), tmp_path / "growing"
    rerun(write_study(tmp_path, models, panel[panel["year"] < 2003]), run_directory)
    assert (
        rerun(write_study(tmp_path, models, panel), run_directory).total("Training adapters") == 4
    )
    grown, direct = (
        read_output_tables(directory)["probabilities.csv"].splitlines()
        for directory in (run_directory, run)
    )
    assert set(grown) < set(direct)


def test_changed_answer_retrains_that_respondent_from_that_wave(models, run, person, tmp_path):
    panel = generate_panel_frame()
    panel.loc[(panel["id"] == person) & (panel["year"] == 2002), "income"] = 5
    changed, before = write_study(tmp_path, models, panel), list_adapter_files(run)
    progress = rerun(changed, run)
    assert progress.total("Training adapters") == 2
    assert any("lifemem-plus came from other data" in note for note in progress.notes)
    rerun(changed, tmp_path / "fresh")
    assert read_output_tables(run) == read_output_tables(tmp_path / "fresh")
    assert before.items() < list_adapter_files(run).items()

    assert "Delete 2 adapters" in run_cli("prune", run, input="n\n", code=1).output
    run_cli("prune", run, "--yes")
    assert list_adapter_files(run).keys() == list_adapter_files(tmp_path / "fresh").keys()


def test_a_sweep_trains_only_for_settings_that_training_reads(models, tmp_path):
    progress = RecordingProgress()
    study = write_study(tmp_path, models, design={"methods": ["lifemem"], "waves": [2001]})
    values = {"memory.top_k": [1, 3], "adapter.rank": [8, 2]}
    table = Study(study, progress=progress).sweep(values, tmp_path / "sweep")
    assert progress.total("Training adapters") == 2 * 4
    assert table.query("method == 'lifemem' and metric == 'log_loss'")["value"].nunique() == 4
    assert len(pd.read_csv(tmp_path / "sweep/sweep.csv")) == len(table)
    assert "<svg" in (tmp_path / "sweep/sweep.svg").read_text()


def test_the_report_is_rebuilt_with_no_model(run, monkeypatch):
    before = read_output_tables(run)
    for name in (*before, "report.html"):
        (run / name).unlink()
    monkeypatch.setattr("lifemem_local.runtime.ModelRuntime.__init__", None)
    assert "person_auc" in run_cli("report", run).stdout
    assert read_output_tables(run) == before
    assert (run / "report.html").exists()


def test_only_the_owner_can_read_the_run_directory(finished):
    for path in (finished[1], *finished[1].rglob("*")):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path


def test_locked_run_directory_is_rejected_and_unchanged(study, run):
    before = read_output_tables(run)
    with lock_run_directory(run):
        assert "Another lifemem" in run_cli("run", study, "--out", run, code=2).stderr
    assert read_output_tables(run) == before


def test_run_directory_holds_one_task(study, run):
    assert "one task" in run_cli("run", study, "--out", run, "--task", "impute", code=2).stderr


def test_files_of_the_user_are_never_overwritten(study, tmp_path):
    (tmp_path / "answers.csv").write_text("mine")
    assert "would overwrite" in run_cli("run", study, "--out", tmp_path, code=2).stderr
    assert (tmp_path / "answers.csv").read_text() == "mine"


def test_a_near_copy_is_named_before_training(models, tmp_path):
    panel = generate_panel_frame(200).assign(well=lambda frame: frame["health"])
    study = write_study(tmp_path, models, panel, design={"waves": [2001], "respondents": 1})
    output = run_cli("run", study, "--out", tmp_path / "run", "--methods", "lifemem").stderr
    assert 'exclude = ["well"]' in output.partition("Training")[0]
    assert "of it for people's own adapters" in output.partition("Training")[0]
    assert 'exclude = ["well"]' in run_cli("check", study).stdout


@pytest.mark.parametrize(
    ("sections", "fix"),
    [
        ({"design": {"respondent": 3}}, 'Did you mean "respondents"'),
        ({"variables": {"targets": ["helth"]}}, 'Did you mean "health"'),
        ({"design": {"respondents": 31}}, "at most 30"),
        ({"design": {"evaluate": [2001]}}, "It has answers in 2002, 2003"),
        ({"design": {"methods": ["lifemen"]}}, 'Did you mean "lifemem"'),
        ({"design": {"methods": ["last-answer"]}}, "--task forecast"),
        ({"data": {"files": ["absent.csv"]}}, "absent.csv"),
    ],
)
def test_invalid_study_exits_with_2_before_any_model_loads(
    models, tmp_path, monkeypatch, sections, fix
):
    panel = generate_panel_frame()
    panel["happy"] = panel["happy"].where(panel["year"] > 2001)
    study = write_study(tmp_path, models, panel, **sections)
    monkeypatch.setattr("lifemem_local.runtime.ModelRuntime.__init__", None)
    assert fix in run_cli("run", study, "--out", tmp_path / "run", code=2).stderr
    assert not (tmp_path / "run").exists()


def test_check_lists_every_problem_at_once(models, tmp_path):
    study = write_study(
        tmp_path,
        models,
        variables={"targets": ["helth"], "profile": ["sexx"]},
        design={"methods": ["lifemen"]},
    )
    message = run_cli("check", study, code=2).stderr
    assert all(mistake in message for mistake in ("helth", "sexx", "lifemen"))


def test_check_suggests_settings_that_fit_in_an_hour(models, tmp_path):
    study = write_study(
        tmp_path,
        models,
        generate_panel_frame(3000),
        model={"name": "HuggingFaceTB/SmolLM2-360M-Instruct"},
        design={"respondents": 3000},
        adapter={"epochs": 20},
    )
    check = Study(study).check()
    assert check.costs["seconds"].sum() > 3600
    people = int(check.expectation[-1].split("design.respondents = ")[1].split(";")[0])
    smaller = Study(study, changes={"design.respondents": people}).check()
    assert 3000 < smaller.costs["seconds"].sum() <= 3600


def test_the_training_of_an_interrupted_run_is_not_pruned(study, run, monkeypatch):
    monkeypatch.setattr("lifemem_local.pipeline.run.finish_run", None)
    with pytest.raises(TypeError):
        rerun(study, run, adapter__rank=2, design__waves=[2001], design__methods="lifemem")
    assert "has not finished" in run_cli("prune", run, "--yes", code=2).stderr
    assert "has not finished" in run_cli("doctor", run, code=1).stdout
    assert len(list_adapter_files(run)) == 12 + 4


def test_sweep_of_an_unused_setting_is_rejected(study, tmp_path):
    sweep = "sweep", study, "--set", "memory.decay=0,5", "--out", tmp_path, "--methods", "profile"
    assert "--methods lifemem" in run_cli(*sweep, code=2).stderr


def test_a_sweep_takes_lists_as_values(models, tmp_path):
    study = write_study(tmp_path, models, design={"methods": ["marginal"], "task": "impute"})
    varied = 'variables.targets=["health", "happy"], happy'
    run_cli("sweep", study, "--set", varied, "--out", tmp_path / "sweep")
    swept = pd.read_csv(tmp_path / "sweep/sweep.csv")
    chance = swept.query("method == 'uniform' and metric == 'log_loss'")
    assert dict(zip(chance["value_of_setting"], chance["value"], strict=True)) == pytest.approx(
        {'["health", "happy"]': np.log(6) / 2, "happy": np.log(2)}, abs=1e-4
    )


def test_check_points_out_codes_with_no_labels(models, tmp_path):
    study = write_study(tmp_path, models, generate_panel_frame().assign(pets=[1, 2] * 45))
    assert any('"pets" has only the numbers' in text for text in Study(study).check().findings)


def test_baselines_run_with_a_late_profile_and_a_new_target_among_many_events(models, tmp_path):
    panel, random = generate_panel_frame(), np.random.default_rng(0)
    many = pd.DataFrame(random.integers(3, size=(len(panel), 130))).add_prefix("item")
    panel = panel.join(many).assign(height=np.where(panel["year"] == 2003, 170, np.nan))
    panel["happy"] = panel["happy"].where(panel["year"] > 2001)
    variables = {"profile": ["sex", "height"], "targets": ["happy"]}
    study = Study(write_study(tmp_path, models, panel, variables=variables))
    metrics = study.run(tmp_path / "run", task="forecast", methods="logistic")
    assert metrics.query("metric == 'log_loss'")["value"].notna().all()


def test_a_sample_of_only_forgotten_respondents_is_rejected(models, tmp_path):
    study = Study(write_study(tmp_path, models, design={"methods": ["uniform"], "respondents": 1}))
    study.run(tmp_path / "run")
    study.forget(study.tables()["answers"]["respondent"][0])
    with pytest.raises(UserError, match="has been forgotten"):
        study.run(tmp_path / "run")


def test_run_drops_a_stored_method_that_is_no_longer_registered(study, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(METHODS, "discarded", replace(METHODS["uniform"], name="discarded"))
        assert "discarded" in set(Study(study).run(tmp_path, methods="discarded")["method"])
    assert set(Study(study).run(tmp_path, methods="uniform")["method"]) == {"uniform"}
