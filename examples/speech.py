"""A U-Net, two streaming networks, a tagger over an encoder's pieces, and a speech recogniser."""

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
    SequenceUpSampling,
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


def codec(strides: tuple[int, ...] = (2, 4, 5), width: int = 8) -> tuple[keras.Model, keras.Model]:
    """An encoder and a decoder for one channel of audio, for whole clips and for streams.

    The two models share their weights. In a stream, the length of each piece must be a multiple of
    the product of the `strides`. Start the states at zero.
    """
    options = {"activation": "elu", "return_state": True}
    parts = [
        *(SequenceConv(width, 2 * s, strides=s, context_start=-s, **options) for s in strides),
        *(
            SequenceConvTranspose(width, 2 * s, s, padding="causal", **options)
            for s in strides[::-1]
        ),
        SequenceConv(1, 3, padding="causal", return_state=True),
    ]
    x = whole = frames = keras.Input((None, 1), ragged=True, name="frames")
    inputs, outputs = {"frames": frames}, {}
    for i, part in enumerate(parts):
        whole, state = part(whole)
        name = f"state_{i}"
        inputs[name] = keras.Input(state.shape[1:], name=name)
        x, outputs[f"new_{name}"] = part(x, initial_state=inputs[name])
    # The decoder rounds each clip up to whole strides. With a size of 1, upsampling only cuts.
    whole = SequenceUpSampling(1)([whole, frames])
    return keras.Model(frames, whole), keras.Model(inputs, {"outputs": x, **outputs})


def word_tagger(encoder: keras.Layer, tags: int) -> keras.Model:
    """`encoder` maps padded pieces to vectors. `word_ids` has -1 for padding and special pieces.

    `words` has any integer for each word. Each gets logits, even if the tokenizer gave it no piece.
    """
    pieces = keras.Input((None,), dtype="int32", name="pieces")
    word_ids = keras.Input((None,), dtype="int32", name="word_ids")
    words = keras.Input((None,), dtype="int32", ragged=True, name="words")
    vectors = SequencePool("mean")(SequenceNest()([encoder(pieces), word_ids, words]))
    return keras.Model([pieces, word_ids, words], PerStep(layers.Dense(tags))(vectors))


def recogniser(features: int, letters: int) -> keras.Model:
    """Logits for `tfops.CTCLoss` at every second frame: one for each letter, then the blank's."""
    frames = keras.Input((None, features), ragged=True, name="frames")
    x = SequenceGroupNorm(4)(SequenceConv(32, 5, strides=2, activation="gelu")(frames))
    return keras.Model(frames, SequenceConv(letters + 1, 3)(x))


def ctc_decode(logits: tf.RaggedTensor) -> tf.RaggedTensor:
    """Each frame's likeliest class, without repeats and blanks."""
    by_time = tf.transpose(logits.to_tensor(), [1, 0, 2])
    [letters], _ = tf.nn.ctc_greedy_decoder(by_time, tf.cast(logits.row_lengths(), "int32"))
    return tf.RaggedTensor.from_sparse(letters)
