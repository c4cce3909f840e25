"""The tensors that describe a list of axes to the head."""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lifemem_local.item_model.items import Axis, get_positions


class Encoding(NamedTuple):
    """What the encoder reads from wording, with one row for each axis."""

    signed: Tensor  # Changes sign with the order of the options. Its norm is below 1.
    topic: Tensor  # A unit vector that does not.
    mean_position_estimate: Tensor


class AxisFeatures(NamedTuple):
    signed: Tensor
    topic: Tensor
    mean_position_estimate: Tensor
    mean_position: Tensor  # Of the real answers, from -1 to 1. Never read for a target.
    shares: Tensor  # [axes, options], padded with 0. Never read for a target.
    option_count: Tensor
    option_ids: Tensor  # [axes, options]: hashes of the labels, padded with -1.
    scale_id: Tensor  # Equal for two axes with the same labels, in either order.
    direction: Tensor  # 1 or -1: which of those orders.
    stem_id: Tensor

    def select(self, index: Any) -> Self:
        return type(self)(*(column[index] for column in self))


def predict_correlations(rows: Encoding | AxisFeatures, columns: Encoding | AxisFeatures) -> Tensor:
    """Return the correlations that wording alone suggests, as [..., rows, columns]."""
    return (rows.signed @ columns.signed.mT) * torch.sigmoid(3 * rows.topic @ columns.topic.mT - 1)


def build_features(
    axes: Sequence[Axis],
    shares: Sequence[Sequence[float]],
    encoding: Encoding,
) -> AxisFeatures:
    labels = [axis.options for axis in axes]
    columns = (
        torch.tensor([float(np.dot(get_positions(len(row)), row)) for row in shares]),
        pad_sequence([torch.tensor(row, dtype=torch.float32) for row in shares], batch_first=True),
        torch.tensor([len(row) for row in labels]),
        pad_sequence([_hash_texts(row) for row in labels], batch_first=True, padding_value=-1),
        _hash_texts(["|".join(min(row, row[::-1])) for row in labels]),
        torch.tensor([1.0 if row < row[::-1] else -1.0 for row in labels]),
        _hash_texts([axis.stem for axis in axes]),
    )
    return AxisFeatures(*encoding, *(column.to(encoding.signed.device) for column in columns))


def _hash_texts(texts: Sequence[str]) -> Tensor:
    return torch.tensor([zlib.crc32(text.encode()) for text in texts])
