"""Trains an item model from an item table, and prints its scores on held-out sources."""

import argparse
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path

import pandas as pd
import torch

from lifemem_local.config.settings import MemorySettings
from lifemem_local.core.errors import UserError
from lifemem_local.core.progress import Progress
from lifemem_local.item_model.corpus import Survey, read_corpus, split_by_source
from lifemem_local.item_model.encoder import AxisEncoder, TextEmbedder
from lifemem_local.item_model.encoder_training import train_encoder
from lifemem_local.item_model.head_training import (
    EncodedSurvey,
    encode_survey,
    score_head,
    train_head,
)
from lifemem_local.item_model.model import save_weights
from lifemem_local.models.download import resolve_model

LOG_INTERVAL = 50


def train_item_model(arguments: argparse.Namespace) -> pd.DataFrame:
    """Write the weights to `arguments.out`, and return cross-validated scores.

    An encoder fits its own training items too well, so the head learns from one encoder for each
    fold, applied to the sources that it did not see. The saved encoder then sees every source.
    """
    surveys = read_corpus(arguments.corpus)
    folds = split_by_source(surveys, arguments.folds)
    if len(folds) < 2:
        raise UserError("Training needs --folds of at least 2, and surveys from 2 sources.")
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    encoder_files = resolve_model(arguments.encoder, Progress())
    option_count = max(len(item.options) for survey in surveys for item in survey.items)

    def fit_encoder(held_out: Sequence[Survey], title: str) -> AxisEncoder:
        torch.manual_seed(0)
        encoder = AxisEncoder(TextEmbedder(encoder_files.path))
        encoder.to("cuda" if torch.cuda.is_available() else "cpu")
        training = [survey for survey in surveys if survey not in held_out]
        train_encoder(encoder, training, arguments.steps, arguments.batch, _create_logger(title))
        return encoder

    encoded_folds: list[list[EncodedSurvey]] = []
    for number, fold in enumerate(folds, 1):
        encoder = fit_encoder(fold, f"Encoder without fold {number}")
        encoded_folds.append([encode_survey(encoder, survey, option_count) for survey in fold])

    tables = []
    for number, encoded_fold in enumerate(encoded_folds, 1):
        others = [*chain(*(other for other in encoded_folds if other is not encoded_fold))]
        log_step = _create_logger(f"Head without fold {number}")
        head = train_head(others, arguments.head_steps, log_step)
        tables += [
            pd.DataFrame(score_head(head, encoded, hide_battery=hide_battery)).assign(hidden=hidden)
            for encoded in encoded_fold
            for hidden, hide_battery in (("alone", False), ("with its battery", True))
        ]

    head = train_head([*chain(*encoded_folds)], arguments.head_steps, _create_logger("Head"))
    encoder_weights = fit_encoder((), "Encoder").get_trained_weights()
    save_weights(arguments.out, encoder_weights, head, encoder_files.content_hash)
    return pd.concat(tables).groupby("hidden").mean()


def _create_logger(title: str) -> Callable[[float], None]:
    losses: list[float] = []

    def log_step(loss: float) -> None:
        losses.append(loss)
        if len(losses) % LOG_INTERVAL == 0:
            mean = sum(losses[-LOG_INTERVAL:]) / LOG_INTERVAL
            print(f"{title}: step {len(losses)}, loss {mean:.3f}", flush=True)

    return log_step


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m lifemem_local.item_model", description=__doc__)
    add = parser.add_argument
    add("corpus", type=Path, help="directory with items.csv.gz and pairs.npz")
    add("--out", type=Path, required=True, help="safetensors file to write")
    add("--encoder", default=MemorySettings.encoder, help="sentence encoder: a name or directory")
    add("--steps", type=int, default=700, help="training steps for each encoder")
    add("--batch", type=int, default=192, help="items in each of those steps")
    add("--head-steps", type=int, default=900, help="training steps for each head")
    add("--folds", type=int, default=4, help="groups of sources to hold out in turn")
    try:
        print(train_item_model(parser.parse_args(argv)).round(3).to_string())
    except (UserError, OSError) as error:
        raise SystemExit(str(error)) from error


if __name__ == "__main__":
    main()
