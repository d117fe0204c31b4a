"""Keras 3 layers on the TensorFlow backend."""

from tfops.layers._per_step import PerStep
from tfops.layers._ragged_reshape import RaggedReshape
from tfops.layers._sequence_conv import SequenceConv
from tfops.layers._sequence_pool import SequencePool
from tfops.layers._shuffle_channel import ShuffleChannel
from tfops.layers._spectral_norm import SpectralNorm
from tfops.layers._tree_conv import TreeConv

__all__ = [
    "PerStep",
    "RaggedReshape",
    "SequenceConv",
    "SequencePool",
    "ShuffleChannel",
    "SpectralNorm",
    "TreeConv",
]
