"""Encodes an axis's wording: a sentence encoder adapted by a LoRA, then a signed projection."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModel, AutoTokenizer

from lifemem_local.item_model.corpus import read_constructs
from lifemem_local.item_model.features import Encoding
from lifemem_local.item_model.items import Axis

LORA_RANK = 16
SIGNED_WIDTH = 256
TOPIC_WIDTH = 128
MAX_TOKENS = 64
BATCH_SIZES = {"cpu": 16, "cuda": 512}
INITIALIZATION_STRIDE = 8  # Every eighth model-labelled statement initializes the projection.

EmbedTexts = Callable[[Sequence[str]], Tensor]


class _LoraLinear(nn.Module):
    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Parameter(torch.randn(LORA_RANK, base.in_features) / base.in_features**0.5)
        self.up = nn.Parameter(torch.zeros(base.out_features, LORA_RANK))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.base(inputs) + inputs @ self.down.T @ self.up.T


class TextEmbedder(nn.Module):
    """A frozen transformer with a trainable LoRA on each linear layer, and mean pooling."""

    def __init__(self, model_directory: Path) -> None:
        super().__init__()
        self._tokenizer = AutoTokenizer.from_pretrained(model_directory)
        transformer = AutoModel.from_pretrained(model_directory, use_safetensors=True)
        self.transformer = transformer.float().requires_grad_(False)
        self.width: int = transformer.config.hidden_size
        for path, module in list(transformer.named_modules()):
            if isinstance(module, nn.Linear) and not path.startswith("pooler"):
                transformer.set_submodule(path, _LoraLinear(module))

    def forward(self, texts: Sequence[str]) -> Tensor:
        """Return a unit vector for each text. A batch holds texts of similar length."""
        device = self.transformer.device
        token_ids = self._tokenizer(list(texts), truncation=True, max_length=MAX_TOKENS).input_ids
        order = torch.tensor([len(ids) for ids in token_ids]).argsort(stable=True)
        vectors = []
        for indices in order.split(BATCH_SIZES[device.type]):
            unpadded = {"input_ids": [token_ids[index] for index in indices.tolist()]}
            batch = self._tokenizer.pad(unpadded, return_tensors="pt").to(device)
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
                states = self.transformer(**batch).last_hidden_state
            vectors.append((states.float() * batch["attention_mask"][..., None]).sum(1))
        return functional.normalize(torch.cat(vectors))[order.argsort()]


class AxisProjection(nn.Module):
    """Turns the embeddings of an axis's wording and end options into an `Encoding`.

    The signed vector is the wording's content times a gate that reads which end affirms it, plus
    the difference of the ends, which carries options that have a meaning of their own.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        rotation = nn.init.orthogonal_(torch.empty(SIGNED_WIDTH, width), generator=generator)
        self.content = nn.Parameter(rotation.clone())
        self.difference = nn.Parameter(0.3 * rotation)
        self.topic = nn.Parameter(rotation[:TOPIC_WIDTH].clone())
        self.gate = nn.Parameter(torch.zeros(width))
        self.center = nn.Parameter(torch.zeros(width))
        self.strength = nn.Parameter(torch.zeros(width))
        self.mean_position = nn.Parameter(torch.zeros(SIGNED_WIDTH + width))

    def forward(self, axes: Sequence[Axis], embed_texts: EmbedTexts) -> Encoding:
        wording, difference = _embed_axes(axes, embed_texts)
        content = functional.normalize(wording - self.center)
        gate = torch.tanh(4 * difference @ self.gate)[:, None]
        affirmed = gate * (functional.dropout(content, 0.1, self.training) @ self.content.T)
        signed = functional.normalize(affirmed + difference @ self.difference.T)
        return Encoding(
            signed * torch.sigmoid(content @ self.strength + 1)[:, None],
            functional.normalize(content @ self.topic.T),
            torch.cat([signed, difference], 1) @ self.mean_position,
        )

    @torch.no_grad()
    def initialize(self, embed_texts: EmbedTexts) -> None:
        """Point the gate from denial to affirmation, so that all scales start with one sign."""
        axes = [item.axis for item in read_constructs().items[::INITIALIZATION_STRIDE]]
        wording, difference = _embed_axes(axes, embed_texts)
        self.center.copy_(wording.mean(0))
        self.gate.copy_(functional.normalize(difference.mean(0), dim=0))


class AxisEncoder(nn.Module):
    """The two parts together, as they are trained."""

    def __init__(self, embedder: TextEmbedder) -> None:
        super().__init__()
        self.embedder, self.projection = embedder, AxisProjection(embedder.width)

    @property
    def device(self) -> torch.device:
        return self.projection.gate.device

    def forward(self, axes: Sequence[Axis]) -> Encoding:
        return self.projection(axes, self.embedder)

    def get_trained_weights(self) -> dict[str, Tensor]:
        return {name: value for name, value in self.named_parameters() if value.requires_grad}


def _embed_axes(axes: Sequence[Axis], embed_texts: EmbedTexts) -> tuple[Tensor, Tensor]:
    """Return each axis's wording vector, and its high option minus the mean of its low ones."""
    texts = sorted({text for axis in axes for text in (axis.wording, axis.high, *axis.low)})
    vectors, indices = embed_texts(texts), {text: index for index, text in enumerate(texts)}
    low_indices = torch.tensor([indices[option] for axis in axes for option in axis.low])
    offsets = torch.tensor([0, *(len(axis.low) for axis in axes[:-1])]).cumsum(0)
    low = functional.embedding_bag(
        low_indices.to(vectors.device), vectors, offsets.to(vectors.device)
    )
    high = vectors[[indices[axis.high] for axis in axes]]
    return vectors[[indices[axis.wording] for axis in axes]], high - low
