"""The weights file of a trained item model, and prediction with it."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from lifemem_local.core.errors import UserError
from lifemem_local.core.types import Floats, Ints
from lifemem_local.item_model.encoder import AxisProjection, EmbedTexts, TextEmbedder
from lifemem_local.item_model.features import AxisFeatures, build_features
from lifemem_local.item_model.head import Head, HeadOutput, select_neighbors
from lifemem_local.item_model.items import Axis


def save_weights(
    path: Path, encoder_weights: Mapping[str, Tensor], head: Head, encoder_hash: str
) -> None:
    """`encoder_hash` is the content hash of the sentence encoder that was adapted."""
    weights = {**encoder_weights, **head.state_dict(prefix="head.")}
    halved = {name: value.detach().cpu().half().contiguous() for name, value in weights.items()}
    save_file(halved, path, {"encoder_hash": encoder_hash})


class ItemModel:
    """The head and projection in `path`. Its LoRA and projection fit one sentence encoder."""

    def __init__(self, path: Path) -> None:
        self._head = Head().eval()
        try:
            with safe_open(path, "pt") as file:
                self.encoder_hash: str = (file.metadata() or {})["encoder_hash"]
                self._weights = {name: file.get_tensor(name) for name in file.offset_keys()}
            self._head.load_state_dict(self._get_weights("head."))
        except (SafetensorError, KeyError, RuntimeError) as error:
            raise UserError(
                f"{path} is not an item model. Set plus.item_model to a file written by "
                "`python -m lifemem_local.item_model`."
            ) from error

    def load_embedder(self, model_directory: Path) -> TextEmbedder:
        embedder = TextEmbedder(model_directory)
        embedder.load_state_dict(self._get_weights("embedder."), strict=False)
        return embedder.eval().requires_grad_(False)

    def load_projection(self) -> AxisProjection:
        weights = self._get_weights("projection.")
        projection = AxisProjection(len(weights["gate"]))
        projection.load_state_dict(weights)
        return projection.eval()

    @torch.inference_mode()
    def predict_axes(
        self,
        targets: AxisFeatures,
        visible: AxisFeatures,
        is_allowed: np.ndarray,
        compute_correlations: Callable[[Ints], Floats],
    ) -> tuple[Ints, HeadOutput]:
        """Return each target's neighbors, as indices into `visible`, and the head's output.

        `is_allowed` is [targets, visible]. `compute_correlations` receives indices into `visible`.
        """
        indices, mask = select_neighbors(targets, visible, torch.from_numpy(is_allowed))
        distinct, inverse = indices.unique(return_inverse=True)
        correlations = torch.from_numpy(compute_correlations(distinct.numpy())).float()
        between = correlations[inverse[:, :, None], inverse[:, None, :]]
        return indices.numpy(), self._head(targets, visible.select(indices), between, mask)

    def _get_weights(self, prefix: str) -> dict[str, Tensor]:
        return {
            name.removeprefix(prefix): value
            for name, value in self._weights.items()
            if name.startswith(prefix)
        }


@torch.inference_mode()
def encode_axes(
    projection: AxisProjection,
    embed_texts: EmbedTexts,
    axes: Sequence[Axis],
    shares: Sequence[Sequence[float]],
) -> AxisFeatures:
    return build_features(axes, shares, projection(axes, embed_texts))
