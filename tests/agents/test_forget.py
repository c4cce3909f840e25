import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pandas as pd
import pytest

from lifemem_local import RunError, Study, UserError
from lifemem_local.storage.database import Store
from tests.studies import (
    RecordingProgress,
    generate_panel_frame,
    list_adapter_files,
    read_output_tables,
    run_cli,
)

SECRET = "You once kept a tame heron"
POLL = pd.DataFrame({"variable": ["q"], "question": ["Do you sing?"], "values": ["1=Yes|2=No"]})


def find_strings_in_directory(directory, texts):
    content = b"".join(
        bytes(path) + (path.read_bytes() if path.is_file() else b"")
        for path in directory.rglob("*")
    )
    return [text for text in texts if text.encode() in content]


def test_forget_erases_every_trace_permanently(study, run, person):
    events = Study(study).events().query("respondent == @person and variable == 'income'")
    traces = [person, SECRET, *events["statement"], *events["code"]]
    with Study.open(run) as open_study:
        open_study.remember(person, SECRET)
        open_study.train(person)
        open_study.ask(person, "Do you sing?", ["Yes", "No"], method="lifemem")
        open_study.poll(POLL)
        open_study.export("csv")
        open_study.export("gguf", respondent=person)
        assert find_strings_in_directory(run, traces) == traces

        run_cli("forget", run, person, input="n\n", code=1)
        assert find_strings_in_directory(run, traces) == traces
        run_cli("forget", run, person, "--yes")
        assert find_strings_in_directory(run, traces) == []
        assert len(list_adapter_files(run)) == 3 * 3
        assert len(open_study.stored_poll("poll").respondent_ids) == 29

    after, progress = read_output_tables(run), RecordingProgress()
    Study(study, progress=progress).run(run)
    assert find_strings_in_directory(run, traces) == []
    assert read_output_tables(run) == after and progress.total("Answering") == 0
    assert "has no agent" in run_cli("ask", run, person, "Well?", code=2).stderr


def test_results_after_forget_equal_a_run_without_the_respondent(study, run, tmp_path):
    frame, before = generate_panel_frame(), read_output_tables(run)
    unevaluated_id = next(person for person in frame["id"] if person not in before["answers.csv"])
    Study.open(run).forget(unevaluated_id)
    Study(study, data=frame[frame["id"] != unevaluated_id]).run(tmp_path / "without")
    assert read_output_tables(run) == read_output_tables(tmp_path / "without") != before


def test_custom_agent_can_be_forgotten(run):
    before = read_output_tables(run), list_adapter_files(run)
    with Study.open(run) as opened:
        opened.new("keeper-of-birds", "A keeper in a wetland")
        opened.remember("keeper-of-birds", SECRET)
        opened.train()
        opened.forget("keeper-of-birds")
    assert find_strings_in_directory(run, ["keeper-of-birds", "wetland", SECRET]) == []
    assert (read_output_tables(run), list_adapter_files(run)) == before


@pytest.mark.parametrize("unknown_id", ["respondent-99", "%"])
def test_unknown_id_erases_nothing(run, unknown_id):
    before = read_output_tables(run)
    assert "has no respondent" in run_cli("forget", run, unknown_id, "--yes", code=2).stderr
    assert read_output_tables(run) == before


def test_respondent_absent_from_the_data_can_be_forgotten(study, run, person):
    frame = generate_panel_frame()
    with Study(study, data=frame[frame["id"] != person]) as later, Study.open(run) as earlier:
        earlier.poll(POLL)
        later.run(run, methods="uniform")
        assert find_strings_in_directory(run, [person])
        later.forget(person)
    assert find_strings_in_directory(run, [person]) == []


def test_misspelled_custom_agent_gets_a_suggestion(tmp_path):
    run_cli("new", tmp_path, "nurse", "--profile", "A nurse")
    assert 'Did you mean "nurse"' in run_cli("forget", tmp_path, "Nurse", "--yes", code=2).stderr


TIMEOUT_SECONDS = 120


class CallbackProgress(RecordingProgress):
    def __init__(self, on_training=lambda: None, on_note=lambda: None):
        super().__init__()
        self.on_training, self.on_note = on_training, on_note

    @contextmanager
    def stage(self, title, total):
        if title == "Training adapters":
            self.on_training()
        yield lambda steps: None

    def note(self, message):
        self.on_note()


def ask_with_training_callback(run_directory, respondent, callback):
    with Study.open(run_directory, progress=CallbackProgress(on_training=callback)) as study:
        return study.ask(respondent, "Do you sing?", ["Yes", "No"], method="lifemem")


@pytest.fixture
def untrained_respondent(run):
    return next(
        id_
        for id_ in generate_panel_frame()["id"]
        if id_ not in read_output_tables(run)["answers.csv"]
    )


def test_running_ask_cannot_write_the_respondent_back(run, untrained_respondent):
    adapters_before = list_adapter_files(run)
    is_training, may_resume = threading.Event(), threading.Event()

    def pause():
        is_training.set()
        assert may_resume.wait(TIMEOUT_SECONDS)

    with ThreadPoolExecutor() as pool:
        reply = pool.submit(ask_with_training_callback, run, untrained_respondent, pause)
        assert is_training.wait(TIMEOUT_SECONDS)
        # The first note says that `forget` is waiting or, if it took no lock, has erased.
        progress = CallbackProgress(on_note=may_resume.set)
        Study.open(run, progress=progress).forget(untrained_respondent)
        assert reply.result().respondent == untrained_respondent
    assert find_strings_in_directory(run, [untrained_respondent]) == []
    assert list_adapter_files(run) == adapters_before


def test_concurrent_asks_train_the_same_adapters(run, untrained_respondent):
    barrier = threading.Barrier(2, timeout=TIMEOUT_SECONDS)
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(
            ask_with_training_callback, [run] * 2, [untrained_respondent] * 2, [barrier.wait] * 2
        )
    assert first.probabilities == pytest.approx(second.probabilities, abs=1e-3)
    assert len(list_adapter_files(run)) == 5 * 3


def test_open_study_reloads_after_an_interrupted_forget(run, untrained_respondent):
    def interrupt():
        raise KeyboardInterrupt

    with Study.open(run) as study:
        study.remember(untrained_respondent, SECRET)
        with pytest.raises(KeyboardInterrupt):
            Study.open(run, progress=CallbackProgress(on_note=interrupt)).forget(
                untrained_respondent
            )
        with pytest.raises(UserError, match="has no agent"):
            study.remember(untrained_respondent, SECRET)
    assert find_strings_in_directory(run, [untrained_respondent, SECRET]) == []


def list_cache_keys(run_directory, respondent):
    with closing(Store(run_directory / "study.db")) as store:
        return store.list_keys(respondent)


def test_removed_event_leaves_no_text_adapter_or_cached_answer(run, person):
    adapters_before, keys_before = list_adapter_files(run), list_cache_keys(run, person)
    with Study.open(run) as study:
        study.remember(person, SECRET)
        study.train(person)
        study.ask(person, "Do you sing?", ["Yes", "No"], method="lifemem")
        assert (
            find_strings_in_directory(run, [SECRET]) and list_adapter_files(run) != adapters_before
        )
        assert study.remember(person, SECRET, remove=True) == 1
        assert find_strings_in_directory(run, [SECRET]) == []
    assert list_adapter_files(run) == adapters_before
    assert list_cache_keys(run, person) <= keys_before


def test_event_removed_after_an_interrupted_train_leaves_no_adapter(run, person):
    class InterruptingProgress(RecordingProgress):
        @contextmanager
        def stage(self, title, total):
            yield lambda steps: None
            if title == "Training adapters":
                raise KeyboardInterrupt

    adapters_before = list_adapter_files(run)
    with Study.open(run, progress=InterruptingProgress()) as study:
        study.remember(person, SECRET)
        with pytest.raises(KeyboardInterrupt):
            study.train(person)
        assert list_adapter_files(run) != adapters_before
        study.remember(person, SECRET, remove=True)
    assert list_adapter_files(run) == adapters_before


def test_poll_of_only_the_forgotten_respondent_is_deleted(study, tmp_path):
    frame = generate_panel_frame()
    respondent, income = frame.iloc[-1][["id", "income"]]
    with Study(study) as opened:
        opened.run(tmp_path, methods="uniform", respondents="all")
        opened.poll(POLL, method="uniform", name="everyone")
        opened.poll(POLL, method="uniform", where={"income": income})
        opened.forget(respondent)
    assert find_strings_in_directory(tmp_path, [respondent, f"income={income}"]) == []
    assert {path.stem for path in tmp_path.glob("polls/*")} == {"everyone"}


def test_log_is_purged_even_if_poll_files_cannot_be_rewritten(tmp_path, monkeypatch):
    def fail_to_write(store):
        raise RunError("The disk is full.")

    monkeypatch.setattr("lifemem_local.agents.forget.restore_poll_files", fail_to_write)
    study = Study.open(tmp_path)
    study.new("nurse", "A nurse")
    with closing(Store(tmp_path / "study.db")) as store:
        store.get_metadata("run")  # An open connection, like a server's, keeps the log file.
        study.new("keeper", SECRET)
        with pytest.raises(RunError):
            study.forget("keeper")
        assert find_strings_in_directory(tmp_path, [SECRET]) == []
