"""Survey agents built from real people's recorded lives."""

import os

from lifemem_local.core.errors import RunError, UserError
from lifemem_local.version import VERSION as __version__
lazy from lifemem_local.study import Study

# Read when PyTorch or llama.cpp loads OpenMP. By default its threads spin at each barrier, which
# on a busy computer takes the CPU from the very thread that they are waiting for.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

__all__ = ["RunError", "Study", "UserError", "__version__"]
