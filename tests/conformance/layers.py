"""Every layer, described once: how to make it and what to call it on."""

import dataclasses
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from tests.helpers import normal, rows
from tfops import layers

PARENTS = tf.ragged.constant([[-1, 0, 0], [], [1, -1, 1, 2]])
EDGES = tf.constant([[[1, 2], [1, 3], [0, 0]], [[0, 0]] * 3, [[2, 1], [2, 3], [3, 4]]])


@dataclasses.dataclass
class Sample:
    name: str
    make: Callable[[], keras.Layer]
    x: object
    links: object = None  # the second input of a tree
    join: Callable = lambda x: x  # gives the layer's input from the model's
    raw_calls: int = 1
    dtype: str | None = None  # of the output, unless the policy decides it

    def __str__(self):
        return self.name

    def inputs(self):
        return self.x if self.links is None else [self.x, self.links]

    def named_inputs(self):
        return {"x": self.x} if self.links is None else {"x": self.x, "links": self.links}

    def model(self):
        """The layer alone in a Functional model, with random weights."""
        inputs = [
            keras.Input(
                x.shape[1:], dtype=x.dtype.name, ragged=isinstance(x, tf.RaggedTensor), name=name
            )
            for name, x in self.named_inputs().items()
        ]
        inputs = inputs if len(inputs) > 1 else inputs[0]
        model = keras.Model(inputs, self.make()(self.join(inputs)))
        for weight in model.trainable_weights:
            weight.assign(weight + 0.01 * normal(*weight.shape).astype(weight.dtype))
        return model


def _padded(*shape):
    return tf.constant(normal(*shape))


def _nested():
    return tf.RaggedTensor.from_row_splits(rows([2, 0, 3, 1], 4), np.array([0, 3, 3, 4]))


RAGGED = rows([3, 0, 4], 4)
SAMPLES = [
    Sample("shuffle", lambda: layers.ShuffleChannel(2), _padded(3, 2, 2, 6)),
    Sample(
        "conv",
        lambda: layers.SequenceConv(
            3,
            3,
            context_start=-2,
            padding_trainable=True,
            activation="tanh",
            kernel_regularizer="l2",
            activity_regularizer="l2",
            bias_constraint="non_neg",
        ),
        RAGGED,
    ),
    Sample(
        "conv_padded",
        lambda: layers.SequenceConv(3, 2, strides=2, padding="valid"),
        _padded(3, 7, 4),
    ),
    Sample("pool", lambda: layers.SequencePool("sqrt", pad_value=1.0), RAGGED),
    Sample("pool_nested", layers.SequencePool, _nested()),
    Sample("tree", lambda: layers.TreeConv(3, max_depth=3, coefficients="paper"), RAGGED, PARENTS),
    Sample("tree_edges", lambda: layers.TreeConv(3, 2, activation="tanh"), _padded(3, 4, 4), EDGES),
    Sample(
        "tree_coding", lambda: layers.TreeCoding("elu", bias_initializer="ones"), RAGGED, PARENTS
    ),
    Sample(
        "tree_pool",
        lambda: layers.TreePool("three_way", top_fraction=0.3, pad_value=-1.0),
        RAGGED,
        PARENTS,
    ),
    Sample("tree_root", lambda: layers.TreePool("root"), _padded(3, 4, 4), EDGES),
    Sample(
        "tree_lstm",
        lambda: layers.TreeLSTM(3, branching=2, recurrent_regularizer="l2"),
        RAGGED,
        PARENTS,
    ),
    Sample("tree_parent", layers.TreeParent, RAGGED, PARENTS),
    Sample("reshape", lambda: layers.RaggedReshape((2, -1)), RAGGED),
    Sample("per_step", lambda: layers.PerStep(keras.layers.Dense(3)), RAGGED, raw_calls=0),
    Sample(
        "per_step_several",
        lambda: layers.PerStep(keras.layers.Multiply()),
        RAGGED,
        join=lambda x: [x, x],
        raw_calls=0,
    ),
    Sample("conv_grouped", lambda: layers.SequenceConv(6, 2, groups=2), RAGGED),
    Sample(
        "conv_pool", lambda: layers.SequenceConvPool(3, 2, pool_type="sqrt", pad_value=1.0), RAGGED
    ),
    Sample("pool_mean", lambda: layers.SequencePool("mean"), _padded(3, 2, 4)),
    Sample(
        "window_pool", lambda: layers.SequenceWindowPool(3, 2, "same", pool_type="mean"), RAGGED
    ),
    Sample("top_k", lambda: layers.SequenceTopK(2, pad_value=-1.0), RAGGED),
    Sample(
        "conv_transpose", lambda: layers.SequenceConvTranspose(3, 3, 2, activation="tanh"), RAGGED
    ),
    Sample("pad", lambda: layers.SequencePad((2, 1)), RAGGED),
    Sample(
        "up_sampling",
        layers.SequenceUpSampling,
        RAGGED,
        join=lambda x: [layers.SequenceWindowPool(2, padding="same")(x), x],
        raw_calls=2,
    ),
    Sample("group_norm", lambda: layers.SequenceGroupNorm(2, gamma_regularizer="l2"), RAGGED),
    Sample(
        "gather",
        layers.SequenceGather,
        RAGGED,
        join=lambda x: [x, layers.SequencePositions()(x)],
        raw_calls=2,
    ),
    Sample(
        "nest",
        layers.SequenceNest,
        RAGGED,
        join=lambda x: [x, layers.SequencePositions()(x)],
        raw_calls=2,
    ),
    Sample(
        "unnest",
        layers.SequenceUnnest,
        RAGGED,
        join=lambda x: layers.SequenceNest()([x, layers.SequencePositions()(x), x]),
        raw_calls=3,
    ),
    Sample("softmax", layers.SequenceSoftmax, RAGGED),
    Sample(
        "expand",
        layers.SequenceExpand,
        RAGGED,
        join=lambda x: [layers.SequencePool("last")(x), x],
        raw_calls=2,
    ),
    Sample("positions", layers.SequencePositions, RAGGED, dtype="int32"),
    Sample("to_padded", lambda: layers.ToPadded(pad_value=2), RAGGED, raw_calls=0),
    Sample("to_ragged", layers.ToRagged, RAGGED, join=lambda x: layers.ToPadded()(x), raw_calls=0),
    Sample(
        "on_padded",
        lambda: layers.OnPadded(keras.layers.Attention(use_scale=True)),
        RAGGED,
        join=lambda x: [x, x],
        raw_calls=0,
    ),
    Sample(
        "spectral",
        lambda: layers.SpectralNorm(keras.layers.Dense(3), 2, max_norm=0.5),
        _padded(3, 4),
    ),
    Sample(
        "spectral_gru",
        lambda: layers.SpectralNorm(keras.layers.GRU(3)),
        _padded(3, 2, 4),
        raw_calls=2,
    ),
    Sample(
        "spectral_ragged",
        lambda: layers.SpectralNorm(layers.SequenceConv(3, 2)),
        RAGGED,
        raw_calls=2,
    ),
    Sample(
        "spectral_operator",
        lambda: layers.SpectralNorm(keras.layers.Conv1D(2, 2), operator_norm=True, seed=1),
        _padded(3, 4, 2),
    ),
    Sample(
        "spectral_bound",
        lambda: layers.SpectralNorm(
            keras.layers.DepthwiseConv1D(2), tolerance=0.01, per_group=True
        ),
        _padded(3, 4, 2),
    ),
    Sample(
        "spectral_gain",
        lambda: layers.SpectralNorm(
            keras.layers.DepthwiseConv1D(2), per_group=True, learn_gain=True
        ),
        _padded(3, 4, 2),
    ),
]
# The samples whose layers do work of their own, beyond one call into raw.
BEYOND_RAW = {"conv", "conv_padded", "tree_edges", "per_step", "to_ragged", "on_padded", "spectral"}
OPERATOR = next(sample for sample in SAMPLES if sample.name == "spectral_operator")

InvalidArgument = tf.errors.InvalidArgumentError
# (the call, what its error must say, its type unless that is ValueError)
BAD_LAYERS = [
    (lambda: layers.SequencePool()(None), "`inputs` .* must not be or hold None"),
    (lambda: layers.SequenceUpSampling()([RAGGED, None]), "`inputs` .* None at position 1"),
    (lambda: layers.SequenceNest()([RAGGED, PARENTS, None]), "`inputs` .* None at position 2"),
    (lambda: layers.ShuffleChannel(0), r"`groups`.*groups=0"),
    (lambda: layers.ShuffleChannel(2, data_format="NCHW"), r"`data_format`.*NCHW"),
    (
        lambda: layers.ShuffleChannel(4)(keras.Input((8, 5, 5))),
        r"`groups` must divide.*`data_format`",
    ),
    (lambda: layers.SequenceConv(0, 3), r"`filters`.*filters=0"),
    (lambda: layers.SequenceConv(2, (3, 3)), r"`kernel_size`.*\(3, 3\)", TypeError),
    (lambda: layers.SequenceConv(2, 10**6), r"`kernel_size`.*4096"),
    (lambda: layers.SequenceConv(2, 3, strides=0), r"`strides`"),
    (lambda: layers.SequenceConv(2, 3, dilation_rate=-1), r"`dilation_rate`"),
    (lambda: layers.SequenceConv(2, 3, padding="full"), r"`padding` must be one of.*full"),
    (
        lambda: layers.SequenceConv(2, 3, padding="causal", context_start=0),
        r"`context_start`.*causal",
    ),
    (
        lambda: layers.SequenceConv(2, 3, padding="valid", padding_trainable=True),
        r"`padding_trainable`",
    ),
    (lambda: layers.SequenceConv(2, 3)(tf.ragged.constant([[[1.0]], []])), r"ragged_rank=1"),
    (lambda: layers.SequenceConv(2, 3)(_padded(2, 3)), r"\[rows, steps, features\]"),
    (lambda: layers.SequenceConv(2, 3)(_padded(2, 3, 3, 2)), r"nested rows must be ragged"),
    (
        lambda: layers.SequenceConv(2, 3)(tf.ones([1, 2, 3], "int32")),
        r"must be float16.*int32",
        TypeError,
    ),
    (lambda: layers.SequenceConv(2, 3)([[[1.0]]]), r"Only input tensors"),
    (
        lambda: layers.SequenceConv(2, 3)(_padded(2, 3, 1), mask=tf.ones([3, 2], "bool")),
        r"`mask`.*\[3 2\]",
        InvalidArgument,
    ),
    (lambda: SAMPLES[1].model().layers[1](rows([2], 5)), r"the 4 features.*None, 5\)"),
    (lambda: layers.SequenceConv(3, 2, groups=2), r"`groups` must divide `filters`.*2 for 3"),
    (
        lambda: layers.SequenceConv(3, 2, groups=3)(RAGGED),
        r"`groups` must divide the feat.*3 for 4",
    ),
    (lambda: layers.SequenceConv(2, 3, return_state=True), r"`return_state`.*'causal'.*'same'"),
    (lambda: layers.SequenceConvTranspose(2, 3, 0), r"`strides`.*=0"),
    (lambda: layers.SequenceConv(2, 3, padding=-1), r"`padding` must be an integer from 0.*=-1"),
    (lambda: layers.SequenceConv(2, 3, padding=(1, 2)), r"`padding`.*\(1, 2\)", TypeError),
    (lambda: layers.SequenceConv(2, 3, padding=1, return_state=True), r"'causal'.*padding=1"),
    (
        lambda: layers.SequenceConv(2, 3, padding=2**24)(rows([1] * 9, 1)),
        r"`padding` must leave at most",
        InvalidArgument,
    ),
    (
        lambda: layers.SequenceConvTranspose(2, 3, 2, padding=1, output_padding=2),
        r"`output_padding` must be below the stride or the dilation.*=2",
    ),
    (lambda: layers.SequenceConvTranspose(2, 3, return_state=True), r"'causal'.*'same'"),
    (lambda: layers.SequenceUnnest()(RAGGED), r"ragged at two levels.*\(3, None, 4\)"),
    (lambda: layers.SequenceUnnest()(_padded(2, 3, 4, 5)), r"ragged at two levels"),
    (lambda: layers.SequenceUpSampling()([RAGGED] * 3), r"called on x or \[x, like\]"),
    (lambda: layers.SequenceGroupNorm()(RAGGED), r"`groups` must divide the channels.*32 for 4"),
    (lambda: layers.SequenceGather()(RAGGED), r"called on \[x, indices\]"),
    (lambda: layers.SequenceNest()(RAGGED), r"called on \[x, ids\]"),
    (lambda: layers.ToRagged()(_padded(2, 3, 4)), r"mask=attention_mask"),
    (lambda: layers.SequenceWindowPool(0), r"`pool_size`.*=0"),
    (lambda: layers.SequenceWindowPool(padding="causal"), r"`padding` must be one of.*causal"),
    (lambda: layers.SequenceWindowPool(pool_type="sum"), r"`pool_type`.*sum"),
    (lambda: layers.SequenceTopK(1.5), r"`k` must be an integer.*1.5", TypeError),
    (
        lambda: layers.SequenceTopK(2)(_padded(2, 3)),
        r"must have shape \[rows, steps, features\], w",
    ),
    (lambda: layers.SequenceExpand()(RAGGED), r"called on \[per_row, steps\]"),
    (
        lambda: layers.SequenceExpand()([RAGGED, _padded(3, 2)]),
        r"in that order: `per_row` has no steps",
    ),
    (lambda: layers.SequenceExpand()([_padded(2, 2), RAGGED]), r"2 for 3 rows", InvalidArgument),
    (lambda: layers.ToPadded(0), r"`length`.*=0"),
    (lambda: layers.ToPadded(3)(RAGGED), r"at most `length=3`.*one of 4", InvalidArgument),
    (lambda: layers.ToPadded(pad_value=0.5)(PARENTS), r"`pad_value`.*int32.*0.5"),
    (lambda: layers.ToRagged()(_padded(2, 3, 4)), r"must have a mask.*\(2, 3, 4\) with no mask"),
    (lambda: layers.OnPadded(layers.SequencePool()), r"without a wrapper.*SequencePool"),
    (lambda: layers.OnPadded(keras.layers.Conv1D(2, 3)), r"follow a mask.*use `SequenceConv`"),
    (lambda: layers.PerStep(keras.layers.LSTM(2))(RAGGED), r"use `OnPadded`.*LSTM"),
    (
        lambda: layers.PerStep(keras.layers.MultiHeadAttention(1, 2))(RAGGED, RAGGED),
        r"use `OnPadded`.*MultiHeadAttention",
    ),
    (
        lambda: layers.PerStep(keras.layers.Add())([RAGGED, rows([4, 0, 3], 4)]),
        r"`inputs` must have the rows and steps of the first",
        InvalidArgument,
    ),
    (lambda: layers.SequencePool("median"), r"`pool_type`.*median"),
    (lambda: layers.SequencePool()(tf.ragged.constant([[[1.0]], []])), r"ragged_rank=1"),
    (lambda: layers.TreeConv(0), r"`units`"),
    (lambda: layers.TreeConv(2, 0), r"`num_filters`"),
    (lambda: layers.TreeConv(2, max_depth=1), r"`max_depth`"),
    (lambda: layers.TreeConv(2)(RAGGED), r"called on \[nodes, parents\]"),
    (lambda: layers.TreeConv(2)([PARENTS, RAGGED]), r"called on \[nodes, parents\]"),
    (
        lambda: layers.TreeConv(2)([RAGGED, tf.cast(PARENTS, "float32")]),
        r"dtype='int32'",
        TypeError,
    ),
    (
        lambda: layers.TreeConv(2)([rows([3, 2, 4], 4), EDGES]),
        r"tree 1 has 2 nodes and 0 edges",
        InvalidArgument,
    ),
    (lambda: layers.TreeCoding()(RAGGED), r"called on \[nodes, parents\]"),
    (lambda: layers.TreeLSTM(0), r"`units`.*=0"),
    (lambda: layers.TreeLSTM(2)(RAGGED), r"called on \[nodes, parents\]"),
    (
        lambda: layers.TreeLSTM(2, branching=1, validate=False)([RAGGED, PARENTS]),
        r"at most `branching=1` children.*tree 0 has 2 children under the node at index 0",
        InvalidArgument,
    ),
    (lambda: layers.TreeParent()([RAGGED]), r"called on \[nodes, parents\]"),
    (lambda: layers.TreePool()(RAGGED), r"called on \[nodes, parents\]"),
    (lambda: layers.TreePool("last"), r"`pool_type` must be one of.*'last'"),
    (lambda: layers.TreePool(top_fraction=-1), r"`top_fraction`.*=-1"),
    (lambda: layers.TreePool()([RAGGED, abs(PARENTS)]), r"no cycle.*tree 0", InvalidArgument),
    (lambda: layers.RaggedReshape((3,))(RAGGED), r"`target_shape` must keep.*\[3\]"),
    (lambda: layers.RaggedReshape((-1, -1)), r"`target_shape`.*at most one -1"),
    (lambda: layers.PerStep("dense"), r"`layer` must be a Keras layer", TypeError),
    (lambda: layers.SpectralNorm(keras.layers.Dense), r"`layer` must be a Keras layer", TypeError),
    (lambda: layers.SpectralNorm(keras.layers.Dense(2), 0), r"`power_iterations`"),
    (
        lambda: layers.SpectralNorm(keras.layers.Dense(2), max_norm=1, learn_gain=True),
        r"`learn_gain=True` needs `max_norm=None`.*=1",
    ),
    (lambda: layers.SpectralNorm(keras.layers.Dense(2), max_norm=0), r"`max_norm`.*above 0"),
    (
        lambda: layers.SpectralNorm(keras.layers.Dense(2), dtype="float64"),
        r"`dtype` must be set on",
    ),
    (
        lambda: layers.SpectralNorm(keras.layers.Dense(2), axis=2)(_padded(1, 2)),
        r"`axis`.*\(2, 2\)",
    ),
    (lambda: layers.SpectralNorm(keras.layers.ReLU())(_padded(1, 2)), r"must have a kernel"),
    (
        lambda: layers.SpectralNorm(keras.layers.Dense(2), weight_names=["w"])(_padded(1, 2)),
        r"`weight_names`.*'w'.*\['kernel', 'bias'\]",
    ),
    (
        lambda: layers.SpectralNorm(keras.layers.Dense(2), weight_names=["bias"])(_padded(1, 2)),
        r"rank 2 or more.*'bias'",
    ),
    (
        lambda: layers.SpectralNorm(layers.SequenceConv(2, 3), operator_norm=True)(RAGGED),
        r"`operator_norm=True`.*SequenceConv",
    ),
    (
        lambda: layers.SpectralNorm(keras.layers.Conv1D(2, 3), operator_norm=True)(
            keras.Input((None, 2))
        ),
        r"fixed input size",
    ),
    (lambda: layers.SpectralNorm(keras.layers.Dense(2), tolerance=0), r"`tolerance`.*=0"),
    (
        lambda: layers.SpectralNorm(
            keras.layers.DepthwiseConv1D(2), per_group=True, operator_norm=True
        )(_padded(1, 3, 2)),
        r"`per_group=True` needs.*operator_norm=True",
    ),
    (lambda: OPERATOR.model().layers[1](_padded(1, 9, 2)), r"keep the size.*\(4, 2\)"),
]
