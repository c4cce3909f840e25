"""Trains the shared basis to answer visible questions as respondents with given factors do."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy.special import softmax

from lifemem_local.core.hashing import Purpose, create_rng
from lifemem_local.core.types import Floats, Option, Question
from lifemem_local.methods.plus.basis_data import BasisTrainingQuestion
from lifemem_local.methods.plus.factors import build_adapter_coefficients
from lifemem_local.prompts import ChatTokenizer, Tokens, format_choice_prompt, format_system_prompt
from lifemem_local.runtime import ModelRuntime
from lifemem_local.training.shared_basis import Basis
lazy from lifemem_local.training.optimizer import build_learning_rate_schedule
lazy from lifemem_local.training.shared_basis import BasisTrainer, Batch

PROMPTS_PER_STEP = 16
RESPONDENTS_PER_PROMPT = 12
STEPS_PER_QUESTION = 2
LEARNING_RATE = 1.5e-3
# A study with no training question still exports an untrained basis, and a trainer needs a prompt.
PLACEHOLDER_QUESTION = Question(
    "", "", "Yes or no?", "nominal", (Option("1", "Yes"), Option("0", "No"))
)


def tokenize_both_orders(tokenizer: ChatTokenizer, question: Question) -> list[Tokens]:
    """The prompt holds nothing of the respondent, so it is processed once for all of them."""
    return [
        tokenizer.encode_prompt(format_system_prompt(), format_choice_prompt(ordered))
        for ordered in (question, replace(question, options=question.options[::-1]))
    ]


def count_steps(question_count: int, max_step_count: int) -> int:
    return min(max_step_count, STEPS_PER_QUESTION * question_count)


class SharedBasisTrainer:
    """Fits a basis to `training_questions`, and can then predict `validation_questions`."""

    def __init__(
        self,
        runtime: ModelRuntime,
        training_questions: Sequence[BasisTrainingQuestion],
        validation_questions: Sequence[Question] = (),
    ) -> None:
        self._progress, self._settings = runtime.progress, runtime.settings.plus
        self._training_questions = training_questions
        questions = [*(example.question for example in training_questions), *validation_questions]
        questions = list(dict.fromkeys(questions or [PLACEHOLDER_QUESTION]))
        self._prompt_indices = {question: 2 * index for index, question in enumerate(questions)}
        prompts = [
            (tokens, len(question.options))
            for question in questions
            for tokens in tokenize_both_orders(runtime.chat, question)
        ]
        letters = runtime.chat.letters
        self._trainer = BasisTrainer(runtime.backend, prompts, letters, self._settings.layers)

    def fit_basis(self, factors: Floats) -> Basis:
        step_count = count_steps(len(self._training_questions), self._settings.steps)
        schedule = build_learning_rate_schedule(LEARNING_RATE, step_count)
        initial_basis = self._trainer.initial(self._settings.rank, seed=0)
        with self._progress.stage("Training the shared basis", step_count) as advance:
            return self._trainer.fit(
                self._draw_batches(factors), initial_basis, schedule, on_step=lambda _: advance(1)
            )

    def predict_log_probabilities(
        self, basis: Basis, question: Question, factors: Floats
    ) -> Floats:
        """Return the mean over both orders of the options."""
        coefficients = build_adapter_coefficients(factors, basis.rank)
        index = self._prompt_indices[question]
        forward, backward = (self._trainer.predict(basis, index + i, coefficients) for i in (0, 1))
        return (forward + backward[:, ::-1]) / 2

    def _draw_batches(self, factors: Floats) -> Iterator[Batch]:
        rng, prompt_count = create_rng(Purpose.BASIS_BATCHES), 2 * len(self._training_questions)
        size = min(PROMPTS_PER_STEP, prompt_count)
        while True:
            indices, is_reversed = np.divmod(rng.choice(prompt_count, size, replace=False), 2)
            examples = [self._training_questions[index] for index in indices.tolist()]
            # Antithetic pairs cancel much of the gradient's noise.
            drawn = factors[rng.integers(len(factors), size=(size, RESPONDENTS_PER_PROMPT // 2))]
            batch_factors: np.ndarray = np.concatenate([drawn, -drawn], axis=1)
            option_count = max(len(example.model.bias) for example in examples)
            labels = np.zeros((size, RESPONDENTS_PER_PROMPT, option_count))
            for row, example in enumerate(examples):
                probabilities = softmax(example.model.compute_logits(batch_factors[row]), axis=1)
                step = -1 if is_reversed[row] else 1
                labels[row, :, : probabilities.shape[1]] = probabilities[:, ::step]
            prompts = np.array([self._prompt_indices[example.question] for example in examples])
            coefficients = build_adapter_coefficients(batch_factors, self._settings.rank)
            yield Batch(prompts + is_reversed, coefficients, labels, np.ones(labels.shape[:2]))
