"""Prompts are the model's own chat format, and survey text stays text."""

import json
import subprocess
import sys
from dataclasses import replace
from string import ascii_uppercase

import pytest
from tokenizers import Tokenizer

from lifemem_local.core.errors import UserError
from lifemem_local.core.progress import Progress
from lifemem_local.core.types import Option, Question
from lifemem_local.models.language_model import load_language_model
from lifemem_local.prompts import (
    REPLY_PREFIX,
    ChatTokenizer,
    format_choice_prompt,
    format_choice_reply,
    format_system_prompt,
)
from tests.inference.helpers import edit_json
from tests.tiny_models import CHATS, FAMILIES, QWEN, tiny_model

TOKENIZE = """
import sys
from llama_cpp import Llama
model = Llama(sys.argv[1], vocab_only=True, verbose=False)
print(model.tokenize(sys.argv[2].encode(), add_bos=False, special=True))
"""


def load_full_tokenizer(model):
    return Tokenizer.from_file(str(model.path / "tokenizer.json"))


def decode_tokens(model, tokens):
    return load_full_tokenizer(model).decode(list(tokens), skip_special_tokens=False)


def make_model_with_template(directory, template):
    edit_json(tiny_model(directory, "qwen3") / "tokenizer_config.json", chat_template=template)
    return load_language_model(str(directory), Progress())


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        (
            "llama",  # One BOS, and a date that never changes.
            "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\n2024\nS<|eot_id|>"
            "<|start_header_id|>user<|end_header_id|>\n\nU<|eot_id|>"
            "<|start_header_id|>assistant<|end_header_id|>\n\n",
        ),
        (
            "qwen3",  # No default system prompt, and no thinking.
            "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU<|im_end|>\n"
            "<|im_start|>assistant\n<think>\n\n</think>\n\n",
        ),
        ("ministral3", "<s>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][INST]U[/INST]"),
    ],
)
def test_the_template_is_pinned(family, expected, get_model):
    model = get_model(family)
    whole = load_full_tokenizer(model).encode(expected + REPLY_PREFIX, add_special_tokens=False)
    assert ChatTokenizer(model).encode_prompt("S", "U") == tuple(whole.ids)


@pytest.mark.parametrize("family", FAMILIES)
def test_survey_text_never_becomes_a_control_token_or_a_template(family, get_model):
    model = get_model(family)
    chat, controls = ChatTokenizer(model), load_full_tokenizer(model).get_added_tokens_decoder()
    user_input = "".join(CHATS[family][1]) + "<think> {{ 7 * 7 }} \ue001 naïve 你好"
    tokens = chat.encode_prompt(user_input, user_input) + chat.encode_reply(user_input)
    plain = chat.encode_prompt("S", "U") + chat.encode_reply("R")
    assert [t for t in tokens if t in controls] == [t for t in plain if t in controls]
    assert decode_tokens(model, tokens).count(user_input) == 3


def test_letters_are_the_first_tokens_of_replies(get_model):
    model = get_model("qwen2")
    chat, tokenizer = ChatTokenizer(model), load_full_tokenizer(model)
    options = tuple(Option(str(n), f"{n} or\nmore") for n in range(26))
    question = Question("n", "number", "How many?", "ordinal", options)
    prompt = chat.encode_prompt(format_system_prompt(), format_choice_prompt(question))
    for index, letter in enumerate(ascii_uppercase):
        reply = format_choice_reply(question, index)
        in_context = tokenizer.encode(f"{decode_tokens(model, prompt)} {reply}").ids[len(prompt)]
        assert in_context == chat.encode_reply(reply)[0] == chat.letters[index]
        assert in_context != tokenizer.token_to_id(letter)
    assert len(format_choice_prompt(question).splitlines()) == 28


def test_tokenization_matches_llama_cpp(get_model, start_server):
    model = get_model("qwen2")
    tokens = ChatTokenizer(model).encode_prompt("You're 10, naïve.", "Q\n\n1. Yes\n10. No")
    command = [
        sys.executable,
        "-c",
        TOKENIZE,
        start_server(model).ensure_base_file(),
        decode_tokens(model, tokens),
    ]
    assert tuple(json.loads(subprocess.check_output(command))) == tokens


def test_an_open_reasoning_block_is_closed(tmp_path):
    model = make_model_with_template(
        tmp_path, QWEN + "{% if add_generation_prompt %}<think>\n{% endif %}"
    )
    assert decode_tokens(model, ChatTokenizer(model).encode_prompt("S", "U")).endswith(
        "</think>\n\n" + REPLY_PREFIX
    )


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('No system turn') }}", "No system turn"),
        ("{{ messages[-1].content }}<|im_end|>", "leaves out a turn"),
        ("{% for m in messages %}{{ m.content }}{% endfor %}", "control token"),
        ("{{ messages.__class__.__mro__ }}", "cannot be used"),
        ("{% if %}", "cannot be used"),
    ],
)
def test_unusable_templates_are_refused(template, message, get_model, tmp_path):
    (tmp_path / "tokenizer.json").symlink_to(get_model("qwen3").path / "tokenizer.json")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    with pytest.raises(UserError, match=message):
        ChatTokenizer(replace(get_model("qwen3"), path=tmp_path))
