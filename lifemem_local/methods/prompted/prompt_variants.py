"""The prompt text of the comparison methods: anti-stereotype, multilingual and simvbg."""

from typing import Literal, NamedTuple

from lifemem_local.core.hashing import Purpose, create_rng

type PromptVariant = Literal["anti-stereotype", "multilingual", "story"]

ANTI_STEREOTYPE_INSTRUCTION = (
    "People in any group differ widely. Do not infer your answer from your group labels."
)


class Language(NamedTuple):
    persona_instruction: str
    letter_instruction: str


# The translations are model-written.
LANGUAGES = (
    Language("Answer as yourself.", "Give the letter of one option."),
    Language("Responde por ti mismo.", "Indica la letra de una opción."),
    Language("Répondez en votre nom.", "Donnez la lettre d'une option."),
    Language("Antworte für dich selbst.", "Nenne den Buchstaben einer Option."),
    Language("Responda por si mesmo.", "Indique a letra de uma opção."),
    Language("Ответьте от своего имени.", "Укажите букву одного варианта."),
    Language("请以你自己的身份回答。", "请写出一个选项的字母。"),
    Language("自分自身として答えてください。", "選択肢の文字を一つ書いてください。"),
)

# SimVBG (arXiv 2505.23827) combines a cognitive, an affective and a behavioural answer.
STORY_FRAMINGS = (
    "Answer from what you know and believe.",
    "Answer from how you feel.",
    "Answer from what you actually do.",
)
STORY_REQUEST = "Tell the story of your life in a few sentences: family, work and what you value."
STORY_TOKENS = 96


def draw_language(respondent_id: str, seed: int) -> Language:
    return LANGUAGES[
        create_rng(Purpose.LANGUAGE_CHOICE, seed, respondent_id).integers(len(LANGUAGES))
    ]
