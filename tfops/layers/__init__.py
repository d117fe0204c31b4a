"""Keras 3 layers on the TensorFlow backend."""

from tfops.layers._on_padded import OnPadded
from tfops.layers._per_step import PerStep
from tfops.layers._ragged_reshape import RaggedReshape
from tfops.layers._sequence_conv import SequenceConv
from tfops.layers._sequence_conv_pool import SequenceConvPool
from tfops.layers._sequence_conv_transpose import SequenceConvTranspose
from tfops.layers._sequence_expand import SequenceExpand
from tfops.layers._sequence_gather import SequenceGather
from tfops.layers._sequence_group_norm import SequenceGroupNorm
from tfops.layers._sequence_nest import SequenceNest, SequenceUnnest
from tfops.layers._sequence_pad import SequencePad
from tfops.layers._sequence_pool import SequencePool
from tfops.layers._sequence_positions import SequencePositions
from tfops.layers._sequence_softmax import SequenceSoftmax
from tfops.layers._sequence_top_k import SequenceTopK
from tfops.layers._sequence_up_sampling import SequenceUpSampling
from tfops.layers._sequence_window_pool import SequenceWindowPool
from tfops.layers._shuffle_channel import ShuffleChannel
from tfops.layers._spectral_norm import SpectralNorm
from tfops.layers._to_padded import ToPadded
from tfops.layers._to_ragged import ToRagged
from tfops.layers._tree_coding import TreeCoding
from tfops.layers._tree_conv import TreeConv
from tfops.layers._tree_lstm import TreeLSTM
from tfops.layers._tree_parent import TreeParent
from tfops.layers._tree_pool import TreePool

__all__ = [
    "OnPadded",
    "PerStep",
    "RaggedReshape",
    "SequenceConv",
    "SequenceConvPool",
    "SequenceConvTranspose",
    "SequenceExpand",
    "SequenceGather",
    "SequenceGroupNorm",
    "SequenceNest",
    "SequencePad",
    "SequencePool",
    "SequencePositions",
    "SequenceSoftmax",
    "SequenceTopK",
    "SequenceUnnest",
    "SequenceUpSampling",
    "SequenceWindowPool",
    "ShuffleChannel",
    "SpectralNorm",
    "ToPadded",
    "ToRagged",
    "TreeCoding",
    "TreeConv",
    "TreeLSTM",
    "TreeParent",
    "TreePool",
]
