"""A U-Net, a streaming network, a tagger over an encoder's pieces, and a speech model with CTC."""

import keras
import tensorflow as tf
from keras import layers

from tfops.layers import (
    PerStep,
    SequenceConv,
    SequenceConvTranspose,
    SequenceGroupNorm,
    SequenceNest,
    SequencePool,
)


def u_net(features: int, widths: tuple[int, ...] = (16, 32, 64)) -> keras.Model:
    """Each level halves the rows. On the way up, they are cut to the lengths of their skip."""
    x = frames = keras.Input((None, features), ragged=True, name="frames")
    skips = []
    for width in widths:
        skips.append(x)
        x = SequenceGroupNorm(4)(SequenceConv(width, 3, strides=2, activation="gelu")(x))
    for width, skip in zip(widths[::-1], skips[::-1], strict=True):
        x = SequenceConvTranspose(width, 4, 2, activation="gelu")([x, skip])
        x = layers.Concatenate()([x, skip])
    return keras.Model(frames, SequenceConv(features, 1)(x))


def streaming(features: int, dilations: tuple[int, ...] = (1, 2, 4)) -> keras.Model:
    """A causal network that takes and gives a state for each layer. Start the states at zero."""
    inputs = {"frames": keras.Input((None, features), ragged=True, name="frames")}
    x, outputs = inputs["frames"], {}
    for i, dilation in enumerate(dilations):
        name = f"state_{i}"
        inputs[name] = keras.Input((2 * dilation, features), name=name)
        conv = SequenceConv(
            features,
            3,
            padding="causal",
            dilation_rate=dilation,
            activation="tanh",
            return_state=True,
        )
        y, outputs[f"new_{name}"] = conv(x, initial_state=inputs[name])
        x = layers.Add()([x, y])
    return keras.Model(inputs, {"outputs": x, **outputs})


def word_tagger(encoder: keras.Layer, tags: int) -> keras.Model:
    """`encoder` maps padded pieces to vectors. `word_ids` has -1 for padding and special pieces."""
    pieces = keras.Input((None,), dtype="int32", name="pieces")
    word_ids = keras.Input((None,), dtype="int32", name="word_ids")
    words = SequencePool("mean")(SequenceNest()([encoder(pieces), word_ids]))
    return keras.Model([pieces, word_ids], PerStep(layers.Dense(tags))(words))


def recogniser(features: int, letters: int) -> keras.Model:
    """Logits for every second frame, over the letters and then CTC's blank."""
    frames = keras.Input((None, features), ragged=True, name="frames")
    x = SequenceGroupNorm(4)(SequenceConv(32, 5, strides=2, activation="gelu")(frames))
    return keras.Model(frames, SequenceConv(letters + 1, 3)(x))


def ctc_loss(labels: tf.RaggedTensor, logits: tf.RaggedTensor) -> tf.Tensor:
    """The loss of each row. Pass this function to `compile`."""
    dense = [tf.cast(labels, "int32").to_tensor(), logits.to_tensor()]
    lengths = [labels.row_lengths(), logits.row_lengths()]
    return tf.nn.ctc_loss(*dense, *lengths, logits_time_major=False, blank_index=-1)


def ctc_decode(logits: tf.RaggedTensor) -> tf.RaggedTensor:
    by_time = tf.transpose(logits.to_tensor(), [1, 0, 2])
    [letters], _ = tf.nn.ctc_greedy_decoder(by_time, tf.cast(logits.row_lengths(), "int32"))
    return tf.RaggedTensor.from_sparse(letters)
