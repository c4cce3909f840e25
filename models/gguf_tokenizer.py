"""Converts a byte-level BPE tokenizer and its chat template to GGUF metadata, and back."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from lifemem_local.models.download import read_json
from lifemem_local.models.language_model import LanguageModel, read_chat_template

# GGUF records only a name for the pre-tokenizer. These are the patterns in each
# family's tokenizer.json, as llama.cpp's llama-vocab.cpp quotes them.
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_PUNCTUATION = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_PATTERNS = {
    "llama-bpe": (_CONTRACTIONS, _WORD_PREFIX + r"\p{L}+", r"\p{N}{1,3}", _PUNCTUATION),
    "qwen2": (_CONTRACTIONS, _WORD_PREFIX + r"\p{L}+", r"\p{N}", _PUNCTUATION),
    "qwen35": (
        _CONTRACTIONS,
        _WORD_PREFIX + r"[\p{L}\p{M}]+",
        r"\p{N}",
        r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
    ),
    "tekken": (
        f"{_WORD_PREFIX}{_UPPER}*{_LOWER}+",
        f"{_WORD_PREFIX}{_UPPER}+{_LOWER}*",
        r"\p{N}",
        r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
    ),
}
WORD_PATTERNS = {name: "|".join((*parts, _SPACES)) for name, parts in _PATTERNS.items()}
PRE_TOKENIZERS = (*WORD_PATTERNS, "smollm")


def build_tokenizer_metadata(model: LanguageModel) -> dict[str, Any]:
    tokenizer = read_json(model.path / "tokenizer.json")
    pieces = {token_id: piece for piece, token_id in tokenizer["model"]["vocab"].items()}
    token_types = dict.fromkeys(pieces, TokenType.NORMAL)
    for added in tokenizer["added_tokens"]:
        pieces[added["id"]] = added["content"]
        token_types[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    token_ids = range(model.config["vocab_size"])
    tokens = [pieces.get(token_id, f"[PAD{token_id}]") for token_id in token_ids]
    template, special_tokens = read_chat_template(model)
    merges = tokenizer["model"]["merges"]
    keys = {
        "model": "gpt2",
        "pre": _identify_pre_tokenizer(json.dumps(tokenizer["pre_tokenizer"])),
        "tokens": tokens,
        "token_type": [int(token_types.get(token_id, TokenType.UNUSED)) for token_id in token_ids],
        "merges": [merge if isinstance(merge, str) else " ".join(merge) for merge in merges],
        "add_bos_token": "TemplateProcessing" in json.dumps(tokenizer["post_processor"]),
    } | {
        f"{name}_id": tokens.index(special_tokens[name])
        for name in ("bos_token", "eos_token")
        if name in special_tokens
    }
    return {f"tokenizer.ggml.{key}": keys[key] for key in keys} | {
        "tokenizer.chat_template": template
    }


def _identify_pre_tokenizer(serialized: str) -> str:
    matches = (name for name, pattern in WORD_PATTERNS.items() if json.dumps(pattern) in serialized)
    return next(matches, "smollm" if '"Digits"' in serialized else "gpt-2")


def write_tokenizer(metadata: Mapping[str, Any], directory: Path) -> None:
    tokens, pre_tokenizer = metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.pre"]
    tokenizer = Tokenizer(
        models.BPE(
            {piece: token_id for token_id, piece in enumerate(tokens)},
            [tuple(merge.split(" ")) for merge in metadata["tokenizer.ggml.merges"]],
            ignore_merges=pre_tokenizer in ("llama-bpe", "tekken"),
        )
    )
    if pre_tokenizer.startswith("qwen"):
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(WORD_PATTERNS[pre_tokenizer]), "isolated")
            if pre_tokenizer in WORD_PATTERNS
            else pre_tokenizers.Digits(individual_digits=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=pre_tokenizer == "smollm"),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(
        [
            AddedToken(piece, special=token_type == TokenType.CONTROL, normalized=False)
            for piece, token_type in zip(tokens, metadata["tokenizer.ggml.token_type"], strict=True)
            if token_type in (TokenType.CONTROL, TokenType.USER_DEFINED)
        ]
    )
    tokenizer.save(str(directory / "tokenizer.json"))
    config = {
        name: tokens[metadata[key]]
        for name in ("bos_token", "eos_token")
        if (key := f"tokenizer.ggml.{name}_id") in metadata
    }
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    config["chat_template"] = metadata.get("tokenizer.chat_template")
    (directory / "tokenizer_config.json").write_text(json.dumps(config))
