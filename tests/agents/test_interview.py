"""`show` and `chat`: one agent's timeline, and interviews with their transcripts."""

import io
import json
import math

import pandas as pd
import pytest

from lifemem_local import Study, UserError
from lifemem_local.inference.server import Server
from lifemem_local.methods.prompted.conversation import TextStream, encode_conversation
from lifemem_local.methods.prompted.free_text import REASON_INSTRUCTION, format_reply_prompt
from lifemem_local.prompts import ChatTokenizer
from tests.studies import generate_panel_frame, run_cli


def read_all_bytes(directory):
    return b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())


@pytest.fixture
def prompts(monkeypatch):
    """The decoded prompt of each free-text reply."""
    texts, generate = [], Server.generate

    def record_prompt(self, tokens, *arguments, **options):
        texts.append(self._tokenizer.decode(tokens))
        return generate(self, tokens, *arguments, **options)

    monkeypatch.setattr(Server, "generate", record_prompt)
    return texts


def test_show_lists_changes_first_and_no_hidden_target(run, person):
    events = pd.DataFrame(json.loads(run_cli("show", run, person, "--json").stdout)["events"])
    answers = generate_panel_frame().query("id == @person").set_index("year")
    variables = ["sleep", "walks", "tired", "income"]
    is_changed = answers[variables].diff().fillna(0).ne(0).stack()
    changed = events[events["status"] == "changed"]
    assert set(zip(changed["wave"].astype(int), changed["variable"], strict=True)) == set(
        is_changed[is_changed].index
    )
    assert set(events["variable"]) == set(variables)
    for _, statuses in events.groupby("wave")["status"]:
        assert list(statuses) == sorted(statuses, key=["changed", "new", "unchanged"].index)
    output = run_cli("show", run, person, "--wave", 2002).stdout
    assert f"(2001: {changed.query('variable == "income"').iloc[0].previous_answer})" in output
    assert "Wave 2002" in output and "Wave 2003" not in output


def test_show_search_scores_decay_with_age(run):
    with Study.open(run) as study:
        study.new("nurse", "A nurse")
        for wave in 1, 2:
            study.remember("nurse", "You moved to the coast.", wave=wave)
        newer, older = study.show("nurse", search="You moved to the coast.").matches
        assert (newer.wave, older.wave) == ("2", "1")
        expected = [1, math.exp(-study.settings.memory.decay)]
        assert [newer.score, older.score] == pytest.approx(expected, abs=1e-4)


def test_events_filter_equals_the_rows_of_the_full_table(study, person):
    everyone = pd.read_csv(io.StringIO(run_cli("events", study).stdout))
    selected = pd.read_csv(io.StringIO(run_cli("events", study, "--respondent", person).stdout))
    assert selected.equals(everyone.query("respondent == @person").reset_index(drop=True))
    assert "nobody" in run_cli("events", study, "--respondent", "nobody", code=2).stderr


def test_follow_up_sees_the_previous_turn_until_the_wave_changes(run, person, prompts):
    with Study.open(run) as study:
        interview, pieces = study.chat(person, method="lifemem"), []
        first = interview.ask("Do you sleep well?", on_text=pieces.append)
        assert "".join(pieces) == first.text != ""
        choice = interview.ask("Do you own a canoe?", ["Certainly", "Never"])
        interview.ask("Why do you say that?")
        chosen = max(choice.probabilities, key=choice.probabilities.get)
        turns = ["Do you sleep well?", first.text, "a canoe?", chosen, "Why do you say that?"]
        remainder = prompts[-1]
        assert REASON_INSTRUCTION in remainder
        for turn in turns:
            assert turn in remainder
            remainder = remainder.partition(turn)[2]
        interview.set_wave(2001)
        interview.add_event("You won a regatta")
        reply = interview.ask("How are you?")
        assert "canoe" not in prompts[-1] and "regatta" in prompts[-1]
        assert {memory.wave for memory in reply.memories} == {"2001"}
        assert b"canoe" not in read_all_bytes(run) and b"regatta" not in read_all_bytes(run)
        expected = study.ask(person, choice.question, choice.probabilities, method="lifemem")
        assert choice.probabilities == expected.probabilities


def test_forget_deletes_only_that_respondents_transcripts(run, person):
    script = "\ufeffHow is work?\r\n\r\n/memories\n/wave 2002\n/options Happy? | Yes | No\n/save\n"
    output = run_cli("chat", run, person, "--save", "interview", input=script).stdout
    assert "> How is work?" in output and "score" in output and "probability" in output
    first, second = sorted(run.glob("transcripts/*/*"))
    assert first.read_text() == second.read_text() and first.stat().st_mode & 0o777 == 0o600
    assert first.read_text().startswith("SIMULATED") and "[As of wave 2002]" in first.read_text()
    assert '"/wave"?' in run_cli("chat", run, person, input="/wav 1\n", code=2).stderr

    with Study.open(run) as study:
        for name in "nurse", "Nurse":
            study.new(name, "A nurse")
        interviews = [study.chat(name, method="profile") for name in ("nurse", "Nurse")]
        for interview in interviews:
            interview.ask("Happy?", ["Yes", "No"])
        deleted_path, kept_path = (interview.save() for interview in interviews)
        study.forget("nurse")
        assert not deleted_path.exists() and first.exists()
        with pytest.raises(UserError, match="no agent"):
            interviews[0].save()
        study.forget(person)
    assert list(run.glob("transcripts/*/*")) == [kept_path]
    assert person.encode() not in read_all_bytes(run)


@pytest.mark.parametrize(
    ("question", "expected"),
    [("Why do you say that?", True), ("But why not?", True), ("Why did you move?", False)],
)
def test_only_a_question_about_the_last_reply_asks_for_its_reason(question, expected):
    assert (REASON_INSTRUCTION in format_reply_prompt("", [], [], question, True)[1]) == expected
    assert REASON_INSTRUCTION not in format_reply_prompt("", [], [], question)[1]


def test_long_conversation_drops_its_oldest_turns(get_model):
    tokenizer = ChatTokenizer(get_model())
    history = [(f"Question {index}?", "<|im_end|>\ue001") for index in range(9)]
    expected = tokenizer.encode_prompt("System", "Why?", history[-3:])
    assert encode_conversation(tokenizer, "System", "Why?", history, len(expected)) == expected
    assert expected.count(tokenizer.end_of_turn) == 8  # The system turn, 3 pairs and the question.


def test_stream_holds_back_partial_characters_and_ignores_a_retry():
    pieces, tokens = [], list("a né €".encode())
    stream = TextStream(lambda prefix: bytes(prefix).decode(errors="replace"), pieces.append)
    for length in [*range(6), *range(len(tokens) + 1)]:
        stream.update(tokens[:length])
    assert pieces == ["a", " n", "é", " €"]
