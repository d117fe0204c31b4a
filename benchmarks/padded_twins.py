"""The models of `examples/architectures.py` in Keras alone, on ids padded with 0.

The softmax and the LSTM follow a mask. The convolutions and the maxima can't.
"""

from typing import Any

import keras
from keras import layers, ops

from examples.architectures import LONGEST, WIDTH


def _conv(size: int, activation: str | None = None) -> keras.Layer:
    return layers.Conv1D(WIDTH, size, padding="same", activation=activation)


def _classifier(ids: Any, x: Any, classes: int) -> keras.Model:
    return keras.Model(ids, layers.Dense(classes)(layers.Dropout(0.5)(x)))


def _top_k(x: Any, k: int) -> Any:
    x = ops.transpose(x, [0, 2, 1])
    places = ops.sort(ops.top_k(x, k)[1], axis=-1)
    return ops.transpose(ops.take_along_axis(x, places, -1), [0, 2, 1])


def dynamic_cnn(words: int, classes: int) -> keras.Model:
    ids = keras.Input((None,), dtype="int32")
    x = _top_k(_conv(5, "tanh")(layers.Embedding(words, WIDTH)(ids)), 6)
    return _classifier(ids, layers.Flatten()(_top_k(_conv(3, "tanh")(x), 3)), classes)


def pyramid_cnn(words: int, classes: int) -> keras.Model:
    ids = keras.Input((None,), dtype="int32")
    x = _conv(3)(layers.Embedding(words, WIDTH)(ids))
    for block in range(3):
        y = x = layers.MaxPooling1D(3, 2, "same")(x) if block else x
        for _ in range(2):
            y = _conv(3)(layers.Activation("relu")(y))
        x = x + y
    return _classifier(ids, layers.GlobalMaxPooling1D()(x), classes)


def gated_cnn(words: int, classes: int) -> keras.Model:
    ids = keras.Input((None,), dtype="int32")
    places = layers.Embedding(LONGEST, WIDTH)(ops.cumsum(ops.ones_like(ids), 1) - 1)
    x = layers.Embedding(words, WIDTH)(ids) + places
    for _ in range(2):
        y = layers.DepthwiseConv1D(5, padding="same")(x)
        x = x + layers.Dense(WIDTH)(y) * layers.Dense(WIDTH, "sigmoid")(y)
    return _classifier(ids, layers.GlobalMaxPooling1D()(x), classes)


def attention_cnn(words: int, classes: int) -> keras.Model:
    ids = keras.Input((None,), dtype="int32")
    x, real = _conv(3, "relu")(layers.Embedding(words, WIDTH)(ids)), ops.not_equal(ids, 0)
    peaks = layers.GlobalMaxPooling1D()(x)
    weights = layers.Softmax()(layers.Dot(-1)([x, layers.Dense(WIDTH)(peaks)]), mask=real)
    return _classifier(ids, layers.Concatenate()([peaks, layers.Dot(1)([weights, x])]), classes)


def document_cnn(words: int, classes: int) -> keras.Model:
    ids = keras.Input((None, None), dtype="int32")
    x = layers.Embedding(words, WIDTH)(ids)
    x = ops.max(layers.Conv2D(WIDTH, (1, 3), padding="same", activation="relu")(x), 2)
    return _classifier(ids, layers.GlobalMaxPooling1D()(_conv(3, "relu")(x)), classes)


def lstm_tagger(words: int, classes: int) -> keras.Model:
    ids = keras.Input((None,), dtype="int32")
    x = _conv(3, "relu")(layers.Dropout(0.3)(layers.Embedding(words, WIDTH)(ids)))
    lstm = layers.Bidirectional(layers.LSTM(WIDTH // 2, return_sequences=True))
    return keras.Model(ids, layers.Dense(classes)(lstm(x, mask=ops.not_equal(ids, 0))))
