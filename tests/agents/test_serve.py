"""`serve`, driven over loopback by the `openai` client."""

import json
import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from queue import SimpleQueue
from threading import Event
from typing import Literal
from urllib.parse import urlsplit

import openai
import psutil
import pydantic
import pytest

from lifemem_local import Study, UserError
from lifemem_local.agents.chat_requests import ChatRequest, parse_request
from tests.studies import RecordingProgress

QUESTION, OPTIONS = "Do you trust your neighbours?", ["Yes", "No", "It depends"]
MARKER = "Only 1 option may be selected."
CHOICE = {"extra_body": {"structured_outputs": {"choice": OPTIONS}}}


def create_client(server, api_key=None):
    http_client = openai.DefaultHttpxClient(trust_env=False)  # No proxy.
    return openai.OpenAI(
        base_url=server.url,
        api_key=api_key or server.api_key,
        max_retries=0,
        http_client=http_client,
    )


def complete(client, respondent, text=QUESTION, **options):
    messages = [{"role": "system", "content": "Be human."}, {"role": "user", "content": text}]
    return client.chat.completions.create(model=respondent, messages=messages, **options)


def send_raw(server, method, path, headers, body=None):
    with closing(HTTPConnection(urlsplit(server.url).netloc)) as connection:
        headers = {"Authorization": f"Bearer {server.api_key}"} | headers
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        assert not [name for name, _ in response.getheaders() if "access-control" in name.lower()]
        return response.status, json.loads(response.read())["error"]["code"]


@pytest.fixture(scope="module")
def recorder():
    return RecordingProgress()


@pytest.fixture(scope="module")
def agents(finished, recorder, tmp_path_factory):
    directory = shutil.copytree(finished[1], tmp_path_factory.mktemp("served") / "run")
    with Study.open(directory, progress=recorder) as study:
        yield study


@pytest.fixture(scope="module")
def server(agents):
    return agents.serve(port=0)


@pytest.fixture(scope="module")
def client(server):
    with create_client(server) as client:
        yield client


@pytest.mark.parametrize(
    ("text", "fields", "values"),
    [
        ("\nQ one.\nQ two?\n\n    \nYes\n    \nNo\n    \n\n" + MARKER, {}, ["Yes", "No"]),
        (f"Q one.\n\nQ two?\n\nYes\nNo\n\n{MARKER}", {}, ["Yes", "No"]),
        (f"Q one. Q two?\nYes\nNo\n{MARKER}", {}, ["Yes", "No"]),
        (f"Q one.\nQ two?\n0: Yes\n    \n1: No\n    \n{MARKER}", {}, ["0", "1"]),
        ("Q one. Q two?\nOptions:\n- Yes\n- No", {"guided_choice": ["Yes", "No"]}, ["Yes", "No"]),
        ("Q one. Q two? Options are: 1: Yes, 2: No", {"guided_choice": [1, 2]}, [1, 2]),
        ("Q one. Q two?\n(A) Yes\n(B) No", {"guided_choice": ["A", "B"]}, ["A", "B"]),
        (
            "Q one. Q two?",
            {"structured_outputs": {"json": {"properties": {"x": {"type": "boolean"}}}}},
            [True, False],
        ),
    ],
)
def test_each_request_form_gives_the_same_question(text, fields, values):
    request = ChatRequest(model="1", messages=[{"role": "user", "content": text}], **fields)
    parsed = parse_request(request)
    assert parsed.question.text == "Q one. Q two?"
    assert [option.label for option in parsed.question.options] == ["Yes", "No"]
    assert parsed.values == values


def test_options_get_the_probabilities_of_ask(agents, client, person):
    class Answer(pydantic.BaseModel):
        reason: str
        answer: Literal["Yes", "No", "It depends"]

    edsl_text = "\n    \n".join([QUESTION, *OPTIONS, MARKER])
    bare = complete(client, person, edsl_text, temperature=0, extra_body={"top_logprobs": None})
    distribution = complete(client, person, f'{edsl_text}\nGive a "probabilities" array.')
    choice = complete(client, person, logprobs=True, **CHOICE)
    structured = client.chat.completions.parse(
        model=person,
        messages=[{"role": "user", "content": QUESTION}],
        response_format=Answer,
        temperature=0,
    )
    expected = agents.ask(person, QUESTION, OPTIONS).probabilities
    for completion in bare, distribution, choice, structured:
        assert completion.lifemem["probabilities"] == pytest.approx(expected, abs=1e-6)
    best = max(expected, key=expected.get)
    assert bare.choices[0].message.content == structured.choices[0].message.parsed.answer == best
    listed = json.loads(distribution.choices[0].message.content)["probabilities"]
    assert listed == pytest.approx(list(expected.values()), abs=1e-6)
    entries = choice.choices[0].logprobs.content[0].top_logprobs
    assert {e.token: math.exp(e.logprob) for e in entries} == pytest.approx(expected, abs=1e-6)


def test_streamed_reply_equals_the_whole_one_and_is_not_stored(agents, client, person, capfd):
    text = "What about your zeppelin?"
    whole = complete(client, person, text, max_tokens=12).choices[0]
    options = {"stream": True, "stream_options": {"include_usage": True}, "max_tokens": 12}
    *chunks, last_chunk = complete(client, person, text, **options)
    assert "".join(c.choices[0].delta.content or "" for c in chunks) == whole.message.content != ""
    assert chunks[-1].choices[0].finish_reason == whole.finish_reason
    assert last_chunk.usage.completion_tokens > 0
    stored = b"".join(path.read_bytes() for path in agents.folder.glob("study.db*"))
    assert b"zeppelin" not in stored and "zeppelin" not in "".join(capfd.readouterr())


def test_concurrent_clients_share_a_new_question_but_no_answer(agents, client, recorder):
    respondents = [model.id for model in client.models.list()][:25]

    def get_probabilities(respondent, text="Do you enjoy sailing?"):
        return complete(client, respondent, text, **CHOICE).lifemem["probabilities"]

    get_probabilities(respondents[0], "Do you enjoy rowing?")
    recorder.stages.clear()
    with ThreadPoolExecutor(50) as clients:
        actual = list(clients.map(get_probabilities, respondents * 2))
    assert 0 < [title for title, _ in recorder.stages].count("Embedding") < 10
    expected = [agents.ask(r, "Do you enjoy sailing?", OPTIONS).probabilities for r in respondents]
    assert len({round(row["Yes"], 5) for row in expected}) > 10
    assert actual == [pytest.approx(row, abs=1e-6) for row in expected * 2]


def test_errors_have_the_openai_shape_and_status(server, client, person):
    with pytest.raises(openai.AuthenticationError), create_client(server, "wrong") as stranger:
        stranger.models.list()
    for stream in False, True:
        with pytest.raises(openai.NotFoundError) as error:
            complete(client, "nobody", stream=stream)
        assert error.value.code == "model_not_found"
    for options in (
        {"text": "x" * 3000},
        {"text": f"Question?\n{MARKER}"},
        {"n": 2},
        {"extra_body": {"wave": 1066}},
        {"extra_body": {"structured_outputs": {"regex": ".*"}}},
        {"extra_body": {"structured_outputs": {"json": {"type": "array"}}}},
    ):
        with pytest.raises(openai.BadRequestError):
            complete(client, person, **options)
    path = "/v1/chat/completions"
    assert send_raw(server, "POST", path, {}, b"{") == (400, "invalid_request")
    assert send_raw(server, "GET", "/v1/models", {"Host": "a.invalid"}) == (403, "invalid_host")
    assert send_raw(server, "GET", "/v1/models", {"Authorization": ""}) == (401, "invalid_api_key")
    assert send_raw(server, "GET", "/v1/embeddings", {}) == (404, "not_found")
    assert send_raw(server, "OPTIONS", path, {"Origin": "null"}) == (405, "method_not_allowed")
    # The first is refused before any of its body is sent. The second declares no length.
    assert send_raw(server, "POST", path, {"Content-Length": "999999999"})[0] == 413
    assert send_raw(server, "POST", path, {}, iter([bytes(270_000)]))[0] == 413


@pytest.mark.parametrize("stream", [False, True])
def test_queued_request_is_dropped_when_its_client_leaves(server, person, monkeypatch, stream):
    executor, futures, release, finished = server._executor, SimpleQueue(), Event(), Event()
    submit = executor.submit
    submit(release.wait)  # Occupies the only thread.

    def record_future(*arguments):
        futures.put(future := submit(*arguments))
        future.add_done_callback(lambda _: finished.set())
        return future

    monkeypatch.setattr(executor, "submit", record_future)
    body = {"model": person, "messages": [{"role": "user", "content": "Hi"}], "stream": stream}
    try:
        with closing(HTTPConnection(urlsplit(server.url).netloc)) as connection:
            headers = {"Authorization": f"Bearer {server.api_key}"}
            connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
            queued = futures.get(timeout=30)
        assert finished.wait(30) and queued.cancelled()
    finally:
        release.set()


def test_server_listens_only_on_loopback(agents, server):
    port = urlsplit(server.url).port
    addresses = {c.laddr.ip for c in psutil.Process().net_connections() if c.laddr.port == port}
    assert addresses == {"127.0.0.1"}
    with pytest.raises(UserError, match="another --port"):
        agents.serve(port)


def test_forgotten_agent_is_gone_at_the_next_request(agents):
    agents.new("nurse", "A nurse")
    with agents.serve(0, method="profile") as server, create_client(server) as client:
        assert complete(client, "nurse", **CHOICE).choices[0].message.content in OPTIONS
        agents.forget("nurse")
        with pytest.raises(openai.NotFoundError):
            complete(client, "nurse", **CHOICE)
        assert "nurse" not in [model.id for model in client.models.list()]
