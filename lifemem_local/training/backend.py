"""The operations that training needs from MLX or PyTorch, and the function that loads either."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from lifemem_local.core.errors import UserError
from lifemem_local.core.progress import Progress
from lifemem_local.core.types import Floats, Ints
from lifemem_local.models.hardware import BackendChoice, choose_backend, has_mlx, import_mlx
from lifemem_local.training.architecture import Architecture
lazy from lifemem_local.models.language_model import LanguageModel
lazy from lifemem_local.models.weights import get_training_directory, load_weights
lazy from lifemem_local.training.mlx_backend import MlxBackend
lazy from lifemem_local.training.torch_backend import TorchBackend

Array = Any  # A torch.Tensor or an mlx.core.array.


class Backend(Protocol):
    """A frozen model's weights, by Hugging Face name, and the operations that differ by library."""

    architecture: Architecture
    xp: Any  # torch or mlx.core, for functions with the same signature in both.
    dtype: Any  # Of matrix products. Sums, norms and the optimizer use float32.

    def from_numpy(self, values: Any, dtype: Any = None) -> Array:
        """Copy `values`. Floating-point values become float32 unless `dtype` is given."""

    def to_numpy(self, array: Array) -> Floats: ...

    def cast(self, array: Array, dtype: Any) -> Array: ...

    def split(self, array: Array, sizes: Sequence[int]) -> Sequence[Array]:
        """Split along the last axis."""

    def take(self, array: Array, rows: Array) -> Array:
        """Return `array[rows]`, with a gradient that is summed in a deterministic order."""

    def get_weight(self, name: str) -> Array | None:
        """Return a non-matrix weight in float32, or None if the model has no such weight."""

    def get_token_rows(self, name: str, tokens: Ints) -> Array:
        """Return rows of "model.embed_tokens" or "lm_head", in float32."""

    def apply_linear(self, name: str, inputs: Array) -> Array: ...

    def add_product(self, base: Array, left: Array, right: Array) -> Array:
        """Return `base + left @ right`. May overwrite `base`."""

    def apply_rms_norm(self, inputs: Array, weight: Array, dtype: Any) -> Array: ...

    def rotate(self, heads: Array, cos: Array, sin: Array) -> Array:
        """Return `heads * cos + swapped * sin`, where the last axis's halves are swapped."""

    def apply_swiglu(self, gate: Array, values: Array) -> Array: ...

    def attend(self, queries: Array, keys: Array, values: Array, bias: Array) -> Array:
        """Compute scaled dot-product attention over [batch, heads, tokens, head_size]."""

    def solve(self, lower: Array, values: Array) -> Array:
        """Solve `x + lower @ x = values` for x, where `lower` is strictly lower triangular."""

    def compute_cross_entropy(self, states: Array, tokens: Array, weights: Array) -> Array:
        """Apply the output layer to `states`, and return the weighted sum of the rows' losses."""

    def differentiate(self, loss: Callable[[Array], Array], values: Array) -> tuple[Array, Array]:
        """Return `loss(values)` and its gradient with respect to `values`."""

    def synchronize(self, *arrays: Array) -> None:
        """Evaluate lazily computed `arrays`, which frees their computation graphs."""


def load_backend(
    model: LanguageModel,
    choice: BackendChoice = "auto",
    progress: Progress | None = None,
    gpu: bool = True,
) -> Backend:
    """Load `model` for training. With `gpu=False` MLX runs on the CPU, as PyTorch always does."""
    if choice == "mlx" and not has_mlx():
        raise UserError(
            'model.backend is "mlx", but MLX is not installed. '
            'Install mlx and mlx-lm, or set model.backend = "auto".'
        )
    load_weights(model)  # Names a damaged file, which the back ends' own errors do not.
    directory = get_training_directory(model, progress or Progress())
    architecture = Architecture(model.config)
    if choose_backend(choice) == "torch":
        return TorchBackend(directory, architecture)
    mx = import_mlx()
    mx.set_default_device(mx.gpu if gpu and mx.is_available(mx.gpu) else mx.cpu)
    return MlxBackend(directory, architecture)
