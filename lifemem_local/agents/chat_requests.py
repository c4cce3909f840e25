"""Parses OpenAI chat completion requests, and finds the options of a multiple-choice question."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import BaseModel, Field

from lifemem_local.agents.questions import build_question
from lifemem_local.core.errors import UserError
from lifemem_local.core.types import MAX_OPTIONS, Question

# EDSL ends its list of options with this sentence, and follows it with answering instructions.
EDSL_MARKER = "Only 1 option may be selected."
_EDSL_OPTION_SEPARATOR = re.compile(r"\n {4}\n")
_CODED_OPTION = re.compile(r"(?P<code>-?\d+|[A-Za-z])(?P<scale> )?:(?: (?P<label>.*))?")
_CODE = re.compile(r"-?\d+|[A-Za-z]")
_OPTIONS_HEADING = re.compile(r"(?i)\b(answer )?(options|choices)( are)?:\s*\Z")


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class Message(BaseModel):
    role: str
    content: str | list[TextPart] | None = None

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "\n".join(part.text for part in self.content)
        return self.content or ""


class StructuredOutputs(BaseModel, extra="forbid"):
    choice: list[str | int] | None = None
    json_schema: dict[str, Any] | None = Field(None, alias="json")


class JsonSchema(BaseModel):
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(BaseModel, coerce_numbers_to_str=True):
    """The fields of /v1/chat/completions that have an effect. All others are ignored."""

    model: str
    messages: list[Message] = Field(min_length=1)
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    seed: int | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    n: Literal[1] | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0)
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_choice: list[str | int] | None = None  # vLLM's older name for structured_outputs.choice.
    # Extensions, with the meaning of `ask`'s options.
    wave: str | None = None
    ordered: bool = False
    events: list[str] = Field([], max_length=20)


@dataclass(frozen=True)
class ParsedRequest:
    """A question, and the form in which the client expects its answer."""

    question: Question
    history: tuple[tuple[str, str], ...] = ()  # Earlier (question, reply) pairs.
    values: Sequence[Any] = ()  # What the client calls each option.
    content_format: Literal["text", "json", "probabilities"] = "text"
    json_template: dict[str, Any] | None = None  # The reply object, without its answer.
    answer_key: str | None = None

    def format_content(self, answer: Any, probabilities: Sequence[float]) -> str:
        """Return the message content for `answer`, which is one of `values` or a free text."""
        if self.content_format == "text":
            return str(answer)
        if self.content_format == "probabilities":
            return json.dumps({"probabilities": list(probabilities)})
        if self.answer_key is not None:
            answer = (self.json_template or {}) | {self.answer_key: answer}
        return json.dumps(answer, ensure_ascii=False)


def parse_request(request: ChatRequest) -> ParsedRequest:
    """Raise `UserError` if the request has no valid question. System messages are ignored."""
    turns = [message for message in request.messages if message.role in ("user", "assistant")]
    if not turns or turns[-1].role != "user":
        raise UserError('The last message must have the role "user" and hold the question.')
    text = turns[-1].text
    outputs, response_format = request.structured_outputs, request.response_format
    schema = outputs and outputs.json_schema
    if response_format and response_format.json_schema:
        schema = response_format.json_schema.definition
    if schema:
        values, answer_key, template = _parse_schema(schema)
        parsed = _parse_choices(text, values, request.ordered)
        return replace(parsed, content_format="json", json_template=template, answer_key=answer_key)
    if choices := (outputs and outputs.choice) or request.guided_choice:
        parsed = _parse_choices(text, choices, request.ordered)
    elif EDSL_MARKER in text:
        parsed = _parse_edsl_question(text, request.ordered)
    else:
        parsed = ParsedRequest(build_question(text, (), False), _pair_turns(turns[:-1]))
    if response_format and response_format.type != "text" and parsed.content_format == "text":
        return replace(parsed, content_format="json", answer_key="answer")
    return parsed


def _pair_turns(turns: Sequence[Message]) -> tuple[tuple[str, str], ...]:
    """Pair each assistant message with the user messages since the previous one."""
    pairs, questions = [], []
    for turn in turns:
        if turn.role == "user":
            questions.append(turn.text)
        elif questions:
            pairs.append(("\n".join(questions), turn.text))
            questions = []
    return tuple(pairs)


def _parse_schema(schema: dict[str, Any]) -> tuple[list[Any], str | None, dict[str, Any]]:
    """Return the schema's options, the key that takes the answer, and the other keys' values.

    A schema whose only property is a string has no options, and gets a free-text reply.
    """
    error = UserError(
        "The JSON schema must be an enum, or an object with one enum or boolean property and "
        "otherwise only strings, or an object with one string property."
    )
    try:
        if "enum" in schema:
            return list(schema["enum"]), None, {}
        values_by_key, template = {}, {}
        for key, definition in schema["properties"].items():
            if "$ref" in definition:
                _, section, name = definition["$ref"].split("/")
                definition = schema[section][name]
            if "enum" in definition or definition["type"] == "boolean":
                values_by_key[key] = list(definition.get("enum", [True, False]))
            elif definition["type"] != "string":
                raise error
            template[key] = ""
        [(answer_key, values)] = (values_by_key or {key: [] for key in template}).items()
    except AttributeError, KeyError, TypeError, ValueError:
        raise error from None
    return values, answer_key, template


def _parse_choices(text: str, values: Sequence[Any], ordered: bool) -> ParsedRequest:
    """Separate the question in `text` from any listing of the constrained output's `values`."""
    if len(values) > MAX_OPTIONS:
        raise UserError(f"There are {len(values)} options, and the limit is {MAX_OPTIONS}.")
    labels = [("No", "Yes")[value] if isinstance(value, bool) else str(value) for value in values]
    text = text.partition(EDSL_MARKER)[0]
    if labels and all(map(_CODE.fullmatch, labels)) and (legend := _find_legend(text, labels)):
        text, labels = legend
    else:
        text = "\n".join(
            line for line in text.splitlines() if line.strip().removeprefix("- ") not in labels
        )
    question = build_question(_OPTIONS_HEADING.sub("", text), labels, ordered and bool(labels))
    return ParsedRequest(question, values=values)


def _find_legend(text: str, codes: Sequence[str]) -> tuple[str, list[str]] | None:
    """Split "Question 1: Yes, 2: No" into the question and the label of each of `codes`."""
    labels, end = [], len(text)
    for code in reversed(codes):
        pattern = re.compile(rf"(?<![^\s(]){re.escape(code)}(?: ?[:=]|[.)](?=\s))")
        if not (matches := list(pattern.finditer(text, 0, end))):
            return None
        label = text[matches[-1].end() : end].partition("\n")[0]
        labels.append(label.strip(" ,;|(") or code)
        end = matches[-1].start()
    return text[:end].removesuffix("("), labels[::-1]


def _parse_edsl_question(text: str, ordered: bool) -> ParsedRequest:
    """Parse a question followed by one option per line, bare or as "code: label"."""
    body, _, instructions = text.partition(EDSL_MARKER)
    lines = [line.strip() for line in body.splitlines() if line.strip()]
    matches: list[re.Match[str]] = []
    while len(lines) > 1 and (match := _CODED_OPTION.fullmatch(lines[-1])):
        matches.insert(0, match)
        lines.pop()
    if len(matches) > 1 and "a string corresponding" not in instructions:
        text, values = " ".join(lines), [match["code"] for match in matches]
        labels = [match["label"] or match["code"] for match in matches]
        if matches[0]["scale"]:  # A linear scale, whose points can share a label or have none.
            ordered = True
            labels = [f"{m['code']} ({m['label']})" if m["label"] else m["code"] for m in matches]
    else:
        text, *labels = _split_bare_options(body)
        values = labels
    if not labels:
        raise UserError(f'Put the options on their own lines before "{EDSL_MARKER}"')
    parsed = ParsedRequest(build_question(text, labels, ordered), values=values)
    if '"probabilities"' in instructions:
        return replace(parsed, content_format="probabilities")
    return parsed


def _split_bare_options(body: str) -> list[str]:
    """Return the question, which may have several lines, followed by its options."""
    parts = _EDSL_OPTION_SEPARATOR.split(body)
    if len(parts) < 3:  # The options are the last paragraph or, failing that, all but line 1.
        question, _, last_paragraph = body.strip().rpartition("\n\n")
        is_list = question and "\n" in last_paragraph
        parts = [question, *last_paragraph.splitlines()] if is_list else body.splitlines()
    return [part.strip() for part in parts if part.strip()] or [""]
