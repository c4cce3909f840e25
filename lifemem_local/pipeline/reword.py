"""`reword`: writes the local model's statement of each answer to an editable CSV file."""

from collections import Counter
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pandas as pd

from lifemem_local.config.settings import Settings
from lifemem_local.core.codes import get_comparison_key
from lifemem_local.core.errors import UserError
from lifemem_local.core.progress import Progress
from lifemem_local.core.types import Option, Question
from lifemem_local.inference.server import Server
from lifemem_local.models.language_model import load_language_model
from lifemem_local.prompts import ChatTokenizer
from lifemem_local.survey.csv_writer import write_csv
from lifemem_local.survey.panel.loading import read_panel
from lifemem_local.survey.readers.small_tables import read_rows
from lifemem_local.text.rewrite_validation import validate_rewrite
from lifemem_local.text.statements import format_question, format_statement

COLUMNS = ["variable", "code", "statement", "template", "rejected"]
MAX_REWRITE_TOKENS = 48
QUESTIONS_PER_SAVE = 8
# Model-written examples, about matters that surveys seldom ask.
INSTRUCTION = """Rewrite a survey question and its answer as one short sentence that starts with \
"You" or "Your". Keep the words of the answer, and add nothing.

Question: Do you own a canoe?
Reply: No
Answer: You do not own a canoe.

Question: How often do you bake bread?
Reply: Once a week
Answer: You bake bread once a week.

Question: How would you rate your handwriting?
Reply: Very good
Answer: Your handwriting is very good."""


def reword_study(
    settings: Settings, frame: pd.DataFrame | None, path: Path, progress: Progress
) -> pd.DataFrame:
    """Add a row to `path` for each option that lacks one. Numeric answers keep their template."""
    if path.suffix.lower() != ".csv":
        raise UserError(f"reword writes CSV, so it cannot add to {path}. Give --out a .csv file.")
    panel = read_panel(replace(settings, data=replace(settings.data, wording=None)), frame)
    encoding = settings.data.encoding
    rows = [row.cells for row in read_rows(path, COLUMNS[:3], encoding)] if path.exists() else []
    existing_keys = {(row["variable"].casefold(), get_comparison_key(row["code"])) for row in rows}
    pending = [
        (question, options)
        for question in (panel.questions[name] for name in panel.profile + panel.events)
        if question.kind != "numeric"
        and (
            options := [
                option
                for option in question.options
                if (question.name.casefold(), get_comparison_key(option.code)) not in existing_keys
            ]
        )
    ]
    if not pending and not rows:
        raise UserError(f"{settings.source} has only numbers, which keep their template.")
    if pending:
        path.parent.mkdir(parents=True, exist_ok=True)
        model = load_language_model(settings.model.name, progress)
        tokenizer, server = (
            ChatTokenizer(model),
            Server(model, settings.model, path.parent, progress),
        )
        with closing(server), progress.stage("Rewording", len(pending)) as advance:
            for count, (question, options) in enumerate(pending, start=1):
                rows += _rewrite_options(question, options, tokenizer, server)
                if count % QUESTIONS_PER_SAVE == 0 or count == len(pending):
                    table = _build_table(rows)
                    # Resolved, so that a symbolic link to a shared table is not replaced.
                    write_csv(table, path.resolve(), byte_order_mark=True, encoding=encoding)
                advance(1)
    return _build_table(rows)


def _build_table(rows: list[dict[str, str]]) -> pd.DataFrame:
    columns = dict.fromkeys([*COLUMNS, *(rows[0] if rows else ())])
    return pd.DataFrame(rows, columns=list(columns)).fillna("")


def _rewrite_options(
    question: Question, options: list[Option], tokenizer: ChatTokenizer, server: Server
) -> list[dict[str, str]]:
    prompts = [
        tokenizer.encode_prompt(
            INSTRUCTION, f"Question: {format_question(question)}\nReply: {option.label}"
        )
        for option in options
    ]
    replies = server.generate_many(prompts, None, MAX_REWRITE_TOKENS)
    texts = [tokenizer.decode(reply).partition("\n")[0].strip(' "') for reply in replies]
    text_counts, rows = Counter(texts), []
    for option, text in zip(options, texts, strict=True):
        error = validate_rewrite(text, question, option)
        if not error and text_counts[text] > 1:
            error = "another answer got the same"
        statement, rejection = ("", f"{error}: {text}") if error else (text, "")
        cells = question.name, option.code, statement, format_statement(question, option), rejection
        rows.append(dict(zip(COLUMNS, cells, strict=True)))
    return rows
