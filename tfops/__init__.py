"""Spectral norm, channel shuffle, and ragged and tree convolutions for TensorFlow and Keras 3."""

from tfops import layers, raw, trees
from tfops._batch_by_steps import batch_by_steps
from tfops._check_rows import check_rows
from tfops._core.mode import set_xla, without_xla
from tfops._ctc_loss import CTCLoss
from tfops._export import export_saved_model
from tfops._jit import jit
from tfops._losses import PerStepLoss, PerStepMetric
from tfops._remove_padding import remove_padding
from tfops._transforms import add_spectral_norm, measure_spectral_norms, remove_spectral_norm

__version__ = "0.4.0"

__all__ = [
    "CTCLoss",
    "PerStepLoss",
    "PerStepMetric",
    "add_spectral_norm",
    "batch_by_steps",
    "check_rows",
    "export_saved_model",
    "jit",
    "layers",
    "measure_spectral_norms",
    "raw",
    "remove_padding",
    "remove_spectral_norm",
    "set_xla",
    "trees",
    "without_xla",
]
