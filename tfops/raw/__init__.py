"""Pure TensorFlow functions with PaddlePaddle's argument names."""

from tfops.raw._conv.conv import sequence_conv, sequence_conv_pool
from tfops.raw._conv.transpose import sequence_conv_transpose
from tfops.raw._reshape import reshape
from tfops.raw._sequence_expand import sequence_expand, sequence_positions
from tfops.raw._sequence_gather import sequence_gather
from tfops.raw._sequence_group_norm import sequence_group_norm
from tfops.raw._sequence_nest import sequence_nest, sequence_unnest
from tfops.raw._sequence_pad import sequence_pad
from tfops.raw._sequence_pool import sequence_pool
from tfops.raw._sequence_softmax import sequence_softmax
from tfops.raw._sequence_top_k import sequence_top_k
from tfops.raw._sequence_up_sampling import sequence_up_sampling
from tfops.raw._sequence_window_pool import sequence_window_pool
from tfops.raw._shuffle_channel import shuffle_channel
from tfops.raw._spectral_norm import operator_norm, spectral_norm
from tfops.raw._tree.coding import tree_coding
from tfops.raw._tree.conv import ragged_tree_conv, tree_conv
from tfops.raw._tree.lstm import tree_lstm
from tfops.raw._tree.parent import tree_parent
from tfops.raw._tree.pool import tree_pool

__all__ = [
    "operator_norm",
    "ragged_tree_conv",
    "reshape",
    "sequence_conv",
    "sequence_conv_pool",
    "sequence_conv_transpose",
    "sequence_expand",
    "sequence_gather",
    "sequence_group_norm",
    "sequence_nest",
    "sequence_pad",
    "sequence_pool",
    "sequence_positions",
    "sequence_softmax",
    "sequence_top_k",
    "sequence_unnest",
    "sequence_up_sampling",
    "sequence_window_pool",
    "shuffle_channel",
    "spectral_norm",
    "tree_coding",
    "tree_conv",
    "tree_lstm",
    "tree_parent",
    "tree_pool",
]
