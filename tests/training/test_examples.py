from dataclasses import replace

import pytest

from lifemem_local.config.settings import AdapterSettings
from lifemem_local.core.errors import UserError
from lifemem_local.core.hashing import compute_cache_key
from lifemem_local.core.types import Event, Option, Question
from lifemem_local.prompts import ChatTokenizer
from lifemem_local.training.examples import MAX_REPLY_TOKENS, build_wave_training_set


@pytest.fixture(scope="module")
def chat(get_model):
    return ChatTokenizer(get_model("llama"))


def make_event(wave=0, name="health", kind="nominal", options=3):
    labels = tuple(Option(str(n), f"level {n}") for n in range(options))
    question = Question(name, name, f"What of your {name}?", kind, labels)
    return Event(wave, f"You had {name} in {wave}.", f"I had {name} in {wave}.", question, 1)


def build_training_set(chat, events, wave=0, person="7", seed=42):
    return build_wave_training_set(chat, events, wave, AdapterSettings(), seed, person)


EVENTS = [make_event(wave, name) for wave in (0, 1, 3, 4) for name in "abcdefghij"]


def test_an_event_gives_a_choice_example_and_a_statement_example(chat):
    choice, statement = build_training_set(chat, [make_event()]).examples
    assert "What of your health?\nA. level 0\nB. level 1" in chat.decode(choice.prompt)
    assert (choice.reply, chat.decode(choice.reply)) == ((chat.letters[1],), "B")
    assert chat.decode(statement.reply) == "I had health in 0."
    assert statement.reply[-1] == chat.end_of_turn


@pytest.mark.parametrize("event", [make_event(kind="numeric"), make_event(options=27)])
def test_what_cannot_be_lettered_is_an_open_question(chat, event):
    asked, _ = build_training_set(chat, [event]).examples
    assert "level" not in chat.decode(asked.prompt)
    assert chat.decode(asked.reply) == "level 1"


def test_long_text_is_split_without_loss(chat):
    text = "I went to school. " * 200
    replies = [
        example.reply for example in build_training_set(chat, [Event(0, text, text)]).examples
    ]
    assert max(map(len, replies)) == MAX_REPLY_TOKENS
    assert sum(replies, ()) == chat.encode_reply(text)


def test_a_question_too_long_to_train_on_is_refused_by_name(chat):
    event = make_event()
    long_event = replace(event, question=replace(event.question, text="Is it so? " * 2000))
    with pytest.raises(UserError, match=r'"health" takes .* variables\.exclude'):
        build_training_set(chat, [long_event])


def test_replay_draws_four_distinct_earlier_events_at_half_weight(chat):
    statements = build_training_set(chat, EVENTS, wave=3).examples[1::2]
    weights = {chat.decode(statement.reply): statement.weight for statement in statements}
    assert [weight for text, weight in weights.items() if "in 3." in text] == [1] * 10
    assert [weight for text, weight in weights.items() if text[-2] in "01"] == [0.5] * 4
    assert len(statements) == 14


def test_a_wave_without_events_has_no_training_set(chat):
    assert build_training_set(chat, EVENTS, wave=2) is None


def test_training_set_depends_on_respondent_and_seed_but_not_order_or_later_waves(chat):
    training_set = build_training_set(chat, EVENTS, wave=3)
    assert compute_cache_key(
        build_training_set(chat, EVENTS[:30][::-1], wave=3)
    ) == compute_cache_key(training_set)
    assert build_training_set(chat, EVENTS, wave=3, person="8").examples != training_set.examples
    assert build_training_set(chat, EVENTS, wave=3, seed=1).examples != training_set.examples
    changed = [replace(event, answer=0) for event in EVENTS]
    assert compute_cache_key(build_training_set(chat, changed, wave=3)) != compute_cache_key(
        training_set
    )


def test_every_epoch_has_every_example_in_a_new_order(chat):
    training_set = build_training_set(chat, EVENTS)
    batches = list(training_set.iterate_batches(AdapterSettings()))
    assert list(map(len, batches)) == [16, 4, 16, 4]
    assert {*batches[0], *batches[1]} == {*batches[2], *batches[3]} == set(training_set.examples)
    assert batches[0] != batches[2]
