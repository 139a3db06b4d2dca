"""The commands snn-train and snn-cluster. No other package uses Hydra."""

import gc
from pathlib import Path

gc.freeze()  # torch is already loaded, and the garbage collector would traverse it during the next imports

_PACKAGE = Path(__file__).resolve().parents[1]
# The configs are inside the package in a wheel, and at the repository root in a checkout.
CONFIG_DIR = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
