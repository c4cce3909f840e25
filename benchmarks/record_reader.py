"""Fits and cross-validates the record reader's coefficients on benchmarks/record_cases.txt.

Run `python -m benchmarks.record_reader DIR [--items ITEMS.csv.gz] [--save]`.
"""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax

from benchmarks.studies import open_runtime
from lifemem_local.config.settings import Settings
from lifemem_local.core.types import Floats, Option, Question
from lifemem_local.memory.entailment import Entailment
from lifemem_local.memory.record import convert_to_mass
from lifemem_local.memory.record_judge import COEFFICIENTS_PATH, Judge
from lifemem_local.text.claims import Claims

CASES_PATH = Path(__file__).with_name("record_cases.txt")
FOLD_COUNT = 5
L2_PENALTY = 0.05


@dataclass(frozen=True)
class Case:
    source: Question | str
    question: Question
    expected: list[str]  # One token for each answer of `source`, as the cases file defines them.
    fold: int

    def read(self, judge: Judge) -> Floats:
        if isinstance(self.source, str):
            return judge.read_text(self.source, self.question)
        return judge.read_variable(self.source, self.question)

    def get_permitted(self) -> Floats:
        """[answers, options]"""
        codes = [option.code for option in self.question.options]
        return np.array([[code in token for code in codes] for token in self.expected], dtype=float)


@dataclass(frozen=True)
class RecordingJudge(Judge):
    """Records features, and returns `outputs` in place of the fitted model's."""

    features: list[dict[str, Floats]] = field(default_factory=list)
    outputs: list[Floats] = field(default_factory=list)

    def predict_claims(self, source: Claims, target: Claims) -> Floats:
        if self.outputs:
            return self.outputs.pop(0)
        if not self.is_irrelevant(source, target):
            self.features.append(self.compute_features(source, target))
        return np.zeros((len(source.texts), len(target.texts)))


def build_question(label: str, text: str, kind: str, labels: Sequence[str]) -> Question:
    options = tuple(
        Option(item, item, float(item)) if kind == "numeric" else Option(str(code), item)
        for code, item in enumerate(map(str.strip, labels), start=1)
    )
    return Question(label, label, text or label, kind, options)


def read_cases(items_path: Path | None) -> Iterator[Case]:
    """Without `items_path`, the cases that refer to the item table are skipped."""
    items: dict[str, Question] = {}
    if items_path:
        for row in pd.read_csv(items_path).fillna("").itertuples():
            items[f"{row.survey}/{row.variable}"] = build_question(
                row.label, row.question, "ordinal", row.options.split("|")
            )
    source: Question | str | None = None
    source_count = 0
    for line in CASES_PATH.read_text().splitlines():
        marker, fields = line[0], [item.strip() for item in line[1:].split("|")]
        source_count += marker in "=@>"
        if marker == "=":
            source = build_question(*fields[:3], fields[3].split(";"))
        elif marker == ">":
            source = fields[0]
        elif marker == "@":
            source = items.get(fields[0])
        elif marker == " " and source:
            text, options, expected = fields
            labels = (options or "Yes;No").replace("<", ";").split(";")
            question = build_question(
                text, text, "ordinal" if "<" in options else "nominal", labels
            )
            question = items[text[2:]] if text.startswith("@") else question
            tokens = expected.translate(str.maketrans("yn", "12")).split()
            count = 1 if isinstance(source, str) else len(source.options)
            tokens *= count if tokens == ["-"] else 1
            assert len(tokens) == count, line
            yield Case(source, question, tokens, source_count % FOLD_COUNT)


def build_examples(case: Case, judge: Judge) -> Iterator[tuple[Floats, Floats, float]]:
    """For each premise: features, a mask of correct outcomes (abstaining last), and a weight.

    A claim is correct if the reader gives the expected options when the model outputs only it.
    """
    recorder = RecordingJudge(judge.classify, judge.compute_cosines)
    case.read(recorder)
    if len(recorder.features) != 1:
        return
    features = np.concatenate(list(recorder.features[0].values()), axis=-1)
    permitted = case.get_permitted()
    is_scored = permitted.any(axis=1)
    for row, row_features in enumerate(features):
        is_correct = np.append(np.zeros(len(row_features)), "-" in case.expected)
        for column in range(len(row_features)):
            recorder.outputs.append(np.zeros(features.shape[:2]))
            recorder.outputs[0][row, column] = 1
            reading = case.read(recorder)[is_scored]
            is_correct[column] = (reading * permitted[is_scored]).sum() > reading.sum() / 2
        if is_correct.any():
            yield row_features, is_correct, 1 / len(features)


def fit_coefficients(examples: Sequence[tuple[Floats, Floats, float]]) -> Floats:
    width = max(len(is_correct) for _, is_correct, _ in examples)
    features = np.array([np.pad(x, [(width - len(x) - 1, 1), (0, 0)]) for x, _, _ in examples])
    is_correct = np.array([np.pad(y, (width - len(y), 0)) for _, y, _ in examples]) > 0
    is_outcome = np.array([np.arange(width) >= width - len(y) for _, y, _ in examples])
    weights = np.array([weight for _, _, weight in examples])
    # The corrections are shrunk harder than the shared coefficients.
    penalty = L2_PENALTY * np.tile([1, 4, 4], features.shape[2] // 3)

    def compute_loss(coefficients: Floats) -> tuple[float, Floats]:
        every, correct = (
            np.where(mask, features @ coefficients, -np.inf) for mask in (is_outcome, is_correct)
        )
        loss = weights @ (logsumexp(every, axis=1) - logsumexp(correct, axis=1))
        residuals = weights[:, None] * (softmax(every, axis=1) - softmax(correct, axis=1))
        gradient = np.tensordot(residuals, features, 2) + penalty * coefficients
        return loss + penalty @ coefficients**2 / 2, gradient

    return minimize(compute_loss, np.zeros(len(penalty)), jac=True, method="L-BFGS-B").x


def score_case(case: Case, judge: Judge) -> dict[str, object]:
    """Weights as the reader applies them, averaged over the scored answers of the source."""
    mass, permitted = convert_to_mass(case.read(judge)), case.get_permitted()
    is_scored = permitted.any(axis=1) | ("-" in case.expected)
    correct = (mass * permitted).sum(axis=1)[is_scored]
    return {
        "source": "text" if isinstance(case.source, str) else "variable",
        "expected": "abstain" if "-" in case.expected else "answer",
        "correct_weight": correct.mean(),
        "wrong_weight": (mass.sum(axis=1)[is_scored] - correct).mean(),
    }


def fit_judge(cases: Sequence[Case], judge: Judge) -> tuple[Judge, list[Judge]]:
    """Return a judge fitted to all `cases`, and for each fold one fitted to the other folds."""
    recorder = RecordingJudge(judge.classify, judge.compute_cosines)
    cases[0].read(recorder)
    examples = [(case.fold, example) for case in cases for example in build_examples(case, judge)]

    def fit_without(held_out: int | None) -> Judge:
        fitted = fit_coefficients([example for fold, example in examples if fold != held_out])
        rows = fitted.reshape(-1, 3).round(3).tolist()
        return replace(judge, coefficients=dict(zip(recorder.features[0], rows, strict=True)))

    return fit_without(None), [fit_without(fold) for fold in range(FOLD_COUNT)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.record_reader", description=__doc__)
    parser.add_argument("directory", type=Path, help="keeps the models' outputs between calls")
    parser.add_argument("--items", type=Path, help="the item table, for the cases that refer to it")
    parser.add_argument("--model", default=Settings().plus.entailment)
    parser.add_argument("--save", action="store_true", help="replace the package's coefficients")
    arguments = parser.parse_args()
    cases = list(read_cases(arguments.items))
    with open_runtime(arguments.directory, Settings()) as runtime:
        entailment = Entailment(runtime.store, arguments.model, runtime.progress)
        classify = partial(entailment.classify, sources=())
        judge, by_fold = fit_judge(
            cases, Judge(classify, runtime.get_embeddings().compute_similarities)
        )
        scores = pd.DataFrame([score_case(case, by_fold[case.fold]) for case in cases])
    groups = scores.groupby(["source", "expected"])
    print(groups.mean().round(3).assign(cases=groups.size()).to_string())
    if arguments.save:
        header = (
            f"# Written by `python -m benchmarks.record_reader --save`, for\n# {arguments.model}."
        )
        lines = [f"{name} = {values}" for name, values in judge.coefficients.items()]
        COEFFICIENTS_PATH.write_text("\n".join([header, *lines, ""]))


if __name__ == "__main__":
    main()
