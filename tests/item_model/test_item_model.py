import csv
import gzip
import random

import numpy as np
import pytest
import torch

from lifemem_local.item_model.__main__ import main
from lifemem_local.item_model.augmentation import reword_item
from lifemem_local.item_model.corpus import Item, read_constructs, read_corpus, split_by_source
from lifemem_local.item_model.features import Encoding, build_features
from lifemem_local.item_model.items import build_ordered_axis
from lifemem_local.item_model.locate import BUNDLED_WEIGHTS_PATH
from lifemem_local.item_model.model import ItemModel
from tests.tiny_models import tiny_encoder

ITEM_COUNT = 8


def predict_from_signs(wording_signs, real_signs, mean_position=0.0):
    """Run the bundled head on items of one trait. The first wording sign is the target's."""
    count, generator = len(wording_signs), torch.Generator().manual_seed(0)
    vectors = torch.nn.functional.normalize(0.1 + 0.1 * torch.randn(count, 64, generator=generator))
    signs = torch.tensor(wording_signs)[:, None]
    encoding = Encoding(0.7 * signs * vectors, vectors, torch.zeros(count))
    axes = [build_ordered_axis(f"q{n}", f"q{n}", (f"low {n}", f"high {n}")) for n in range(count)]
    shares = [(0.5 - mean_position / 2, 0.5 + mean_position / 2)] * count
    features = build_features(axes, shares, encoding)
    correlations = 0.4 * np.outer(real_signs, real_signs) + 0.6 * np.eye(count - 1)
    [indices], output = ItemModel(BUNDLED_WEIGHTS_PATH).predict_axes(
        features.select(slice(1)),
        features.select(slice(1, None)),
        np.ones((1, count - 1), dtype=bool),
        lambda selected: correlations[np.ix_(selected, selected)],
    )
    return output._replace(weights=output.weights[0, indices.argsort()].numpy()), correlations


def test_real_correlations_outvote_a_misread_sign():
    real_signs = [1, 1, 1, -1, -1, -1]
    output, correlations = predict_from_signs([1, 1, 1, 1, -1, -1, 1], real_signs)
    assert np.sign(correlations @ output.weights).tolist() == real_signs
    assert output.weights[-1] < output.weights[:3].min()


def test_contradictory_evidence_lowers_the_expected_correlation():
    consistent, _ = predict_from_signs([1] * 7, [1] * 6)
    contradictory, _ = predict_from_signs([1] * 7, [1, 1, 1, -1, -1, -1])
    assert contradictory.correlation < 0.7 * consistent.correlation


@pytest.mark.parametrize("sign", [1, -1])
def test_shares_follow_related_questions(sign):
    output, _ = predict_from_signs([sign] + [1] * 6, [1] * 6, mean_position=0.8)
    assert sign * (output.log_shares[0, 1].exp() - 0.5) > 0.05


def test_bundled_weights_fit_in_ten_megabytes():
    assert BUNDLED_WEIGHTS_PATH.stat().st_size <= 10e6


def test_rewording_preserves_the_direction_of_a_scale():
    rng, item = random.Random(0), Item("Smoker", "Do you smoke?", ("Yes", "No"), (0.2, 0.8))
    highs = {reword_item(item, rng).high for _ in range(300)}
    assert {"no", "not selected", "false"} <= highs
    assert highs.isdisjoint({"yes", "selected", "true", "1"})


def test_opposite_statements_correlate_negatively():
    survey = read_constructs()
    indices = {item.text: index for index, item in enumerate(survey.items)}
    row = survey.correlations[indices["Are you a Republican?"]]
    assert row[indices["Are you a Democrat?"]] < 0 < row[indices["Do you own a gun?"]]


@pytest.fixture
def corpus_directory(tmp_path):
    rng, pairs = np.random.default_rng(0), {}
    with gzip.open(tmp_path / "items.csv.gz", "wt", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["survey", "index", "label", "question", "options", "shares"])
        for name in ("panel2000", "panel2002", "poll"):
            for index in range(ITEM_COUNT):
                scale = ("No|Yes", "0.3|0.7") if index % 2 else ("Low|Mid|High", "0.2|0.3|0.5")
                writer.writerow([name, index, f"Topic {index}", f"Question {index}?", *scale])
            answers = rng.normal(size=(ITEM_COUNT, 200)) + rng.normal(size=200)
            pairs[f"{name}/correlation"] = (127 * np.corrcoef(answers)).astype(np.int8)
            pairs[f"{name}/overlap"] = np.full((ITEM_COUNT, ITEM_COUNT), 200)
    np.savez(tmp_path / "pairs.npz", **pairs)
    return tmp_path


def test_surveys_of_one_source_share_a_fold(corpus_directory):
    folds = split_by_source(read_corpus(corpus_directory), 4)
    names = [[survey.name for survey in fold] for fold in folds]
    assert names == [["panel2000", "panel2002"], ["poll"]]


def test_training_command_writes_loadable_weights(corpus_directory, capsys):
    path, encoder = corpus_directory / "out" / "model.safetensors", corpus_directory / "encoder"
    options = ["--steps", "3", "--batch", "8", "--head-steps", "2"]
    main(
        [
            str(corpus_directory),
            "--out",
            str(path),
            "--encoder",
            str(tiny_encoder(encoder)),
            *options,
        ]
    )
    report = capsys.readouterr().out
    assert "with its battery" in report
    assert "NaN" not in report
    model = ItemModel(path)
    trained = model.load_embedder(encoder)
    assert any(value.any() for name, value in trained.state_dict().items() if name.endswith(".up"))
    assert model.load_projection().gate.shape == (trained.width,)
