"""The prompt format and its tokenization, shared by training and inference."""

import re
from collections import Counter
from collections.abc import Sequence
from datetime import date
from functools import cached_property, lru_cache
from string import ascii_uppercase
from typing import NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from lifemem_local.core.errors import UserError
from lifemem_local.core.types import Question
from lifemem_local.models.language_model import LanguageModel, read_chat_template
from lifemem_local.text.statements import format_question

Tokens = tuple[int, ...]

INSTRUCTION = "Answer with one letter."
REPLY_PREFIX = "Answer:"  # Without it, a small model often starts with a word, not a letter.
ROLE = "You are a person answering a survey."
PINNED_DATE = date(2024, 7, 26)  # The default date in Llama 3.1's template.

# Private-use characters are placeholders for the turns while the template is rendered.
_SYSTEM, _USER, _REPLY = "\ue000", "\ue001", "\ue002"
MAX_HISTORY_LENGTH = 50  # In (question, reply) pairs.


def format_choice_prompt(question: Question, instruction: str = INSTRUCTION) -> str:
    options = (format_choice_reply(question, answer) for answer in range(len(question.options)))
    return "\n".join(filter(None, (format_question(question), *options, instruction)))


def format_word_prompt(question: Question, instruction: str = "") -> str:
    """Return a prompt that is answered with an option's own words."""
    return "\n".join(
        filter(None, (format_question(question), instruction, _format_word_choices(question)))
    )


def _format_word_choices(question: Question) -> str:
    labels = [" ".join(option.label.split()) for option in question.options]
    if all(label.isalnum() for label in labels) and len(labels) == 2:
        return f"Answer {labels[0]} or {labels[1]}."
    return "\n".join(["Answer with one of these:", *(f"- {label}" for label in labels)])


def format_choice_reply(question: Question, answer: int) -> str:
    """Return text such as "B. Very good", whose first token is in `ChatTokenizer.letters`."""
    return f"{ascii_uppercase[answer]}. {' '.join(question.options[answer].label.split())}"


def format_system_prompt(profile: str = "", memories: Sequence[str] = ()) -> str:
    """Put the text that a respondent's prompts share first, so that it is decoded once."""
    return "\n".join(filter(None, (ROLE, profile, *memories)))


@lru_cache(maxsize=1)
def _load_tokenizer(model: LanguageModel) -> Tokenizer:
    return Tokenizer.from_file(str(model.path / "tokenizer.json"))


class ChatTokenizer:
    """Encodes conversations with a model's chat template.

    The template never receives survey text, and that text is encoded with no control tokens, so a
    respondent's text cannot end a turn or start one.
    """

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self._full_tokenizer = _load_tokenizer(model)
        self._text_tokenizer = Tokenizer(self._full_tokenizer.model)
        self._text_tokenizer.normalizer = self._full_tokenizer.normalizer
        self._text_tokenizer.pre_tokenizer = self._full_tokenizer.pre_tokenizer
        self._encode = lru_cache(maxsize=2**14)(self._encode_text)
        added = self._full_tokenizer.get_added_tokens_decoder()
        self._control_ids = {token.content: token_id for token_id, token in added.items()}
        self._get_template_parts = lru_cache(MAX_HISTORY_LENGTH + 1)(self._split_template)
        self._get_template_parts(2)  # Rejects an unusable template now.
        after_reply = self._split_control_tokens(
            self._render_template(_SYSTEM, _USER, _REPLY).partition(_REPLY)[2]
        )
        control_ids = [part for part in after_reply if isinstance(part, int)]
        if not control_ids:
            self._raise_template_error("does not end a reply with a control token")
        self.end_of_turn = control_ids[0]

    def encode_prompt(
        self, system: str, user: str, history: Sequence[tuple[str, str]] = ()
    ) -> Tokens:
        """Encode the turns, up to and including the REPLY_PREFIX that follows `user`.

        `history` holds the (question, reply) pairs between `system` and `user`, oldest first.
        """
        texts = [system]
        for question, reply in history:
            texts += [question, f"{REPLY_PREFIX} {reply}"]
        turns = {index: text.strip() for index, text in enumerate([*texts, user], ord(_SYSTEM))}
        tokens: list[int] = []
        for part in self._get_template_parts(len(turns)):
            tokens += (part,) if isinstance(part, int) else self._encode(part.translate(turns))
        return tuple(tokens)

    def encode_reply(self, text: str) -> Tokens:
        return (*self._encode(f" {text.strip()}"), self.end_of_turn)

    def encode_options(self, question: Question) -> tuple[Tokens, ...]:
        """Return each option's label, cut after the first token that no other option shares.

        The result is empty if two labels have the same tokens, or one is blank.
        """
        labels = [" ".join(option.label.split()) for option in question.options]
        replies = [self.encode_reply(label) for label in labels]
        if not all(labels) or len(set(replies)) < len(replies):
            return ()
        prefix_counts = Counter(reply[: end + 1] for reply in replies for end in range(len(reply)))
        return tuple(
            next(
                reply[: end + 1]
                for end in range(len(reply))
                if prefix_counts[reply[: end + 1]] == 1
            )
            for reply in replies
        )

    @cached_property
    def letters(self) -> Tokens:
        """The first token of the reply for each of the options A to Z."""
        letters = tuple(self.encode_reply(f"{letter}. Yes")[0] for letter in ascii_uppercase)
        if [self.decode([token]) for token in letters] != list(ascii_uppercase):
            raise UserError(
                f'The model "{self._model.name}" has no token of its own for each letter, so its '
                "answers cannot be read. Set model.name to another model."
            )
        return letters

    @property
    def last_prompt_token(self) -> int:
        """The token that ends every prompt, and so activates an answer-only adapter."""
        return self.encode_prompt("", "")[-1]

    def decode(self, tokens: Sequence[int]) -> str:
        return self._full_tokenizer.decode(list(tokens), skip_special_tokens=True).strip()

    def count_tokens(self, text: str) -> int:
        return len(self._encode(text))

    def _encode_text(self, text: str) -> Tokens:
        return tuple(self._text_tokenizer.encode(text, add_special_tokens=False).ids)

    def _split_template(self, turn_count: int) -> list[int | str]:
        placeholders = (chr(ord(_SYSTEM) + index) for index in range(turn_count))
        return self._split_control_tokens(self._render_template(*placeholders) + REPLY_PREFIX)

    def _split_control_tokens(self, rendered: str) -> list[int | str]:
        """Split `rendered` into control token ids and the text between them."""
        present = sorted((text for text in self._control_ids if text in rendered), key=len)
        pattern = "|".join(map(re.escape, reversed(present))) or "(?!)"
        parts = re.split(f"({pattern})", rendered)
        return [self._control_ids.get(part, part) for part in parts if part]

    def _render_template(self, *turns: str) -> str:
        source, special_tokens = read_chat_template(self._model)
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        roles = ["system", *["user", "assistant"] * len(turns)]
        try:
            rendered = environment.from_string(source).render(
                messages=[
                    {"role": roles[index], "content": text} for index, text in enumerate(turns)
                ],
                add_generation_prompt=roles[len(turns) - 1] == "user",
                enable_thinking=False,
                strftime_now=PINNED_DATE.strftime,
                raise_exception=lambda message: self._raise_template_error(f'says "{message}"'),
                **special_tokens,
            )
        except TemplateError as error:
            self._raise_template_error(f"cannot be used ({error})")
        if any(rendered.count(turn) != 1 for turn in turns):
            self._raise_template_error("leaves out a turn of the conversation")
        # Close a reasoning block that the template opens, so that the answer comes next.
        return re.sub(r"<think>\n?\Z", "<think>\n\n</think>\n\n", rendered)

    def _raise_template_error(self, reason: str) -> NoReturn:
        raise UserError(
            f'The chat template of the model "{self._model.name}" {reason}. '
            "Set model.name to another instruction-tuned model."
        )


Chat = ChatTokenizer  # The documented name.
