"""Six text models from layers alone. Each takes ragged word ids and gives logits.

Run it to see their summaries. `benchmarks/architectures.py` trains them beside padded twins.
"""

import keras
from keras import layers

from tfops.layers import (
    OnPadded,
    PerStep,
    SequenceConv,
    SequenceExpand,
    SequencePool,
    SequencePositions,
    SequenceSoftmax,
    SequenceTopK,
    SequenceWindowPool,
)

WIDTH = 128
LONGEST = 512  # the positions that have an embedding


def dynamic_cnn(words: int, classes: int) -> keras.Model:
    """After Kalchbrenner et al. (arXiv:1404.2188), with a fixed k at each level."""
    ids = keras.Input((None,), dtype="int32", ragged=True, name="words")
    x = layers.Embedding(words, WIDTH)(ids)
    x = SequenceTopK(6)(SequenceConv(WIDTH, 5, activation="tanh")(x))
    x = SequenceConv(WIDTH, 3, activation="tanh")(x)  # each row has at most 6 steps now
    x = layers.Flatten()(SequenceTopK(3)(x))
    return keras.Model(ids, layers.Dense(classes)(layers.Dropout(0.5)(x)))


def pyramid_cnn(words: int, classes: int) -> keras.Model:
    """After Johnson and Zhang (ACL 2017): residual blocks, with the rows halved between them."""
    ids = keras.Input((None,), dtype="int32", ragged=True, name="words")
    x = SequenceConv(WIDTH, 3)(layers.Embedding(words, WIDTH)(ids))
    for block in range(3):
        y = x = SequenceWindowPool(3, 2, "same")(x) if block else x
        for _ in range(2):
            y = SequenceConv(WIDTH, 3)(layers.Activation("relu")(y))
        x = layers.Add()([x, y])
    return keras.Model(ids, layers.Dense(classes)(layers.Dropout(0.5)(SequencePool()(x))))


def gated_cnn(words: int, classes: int) -> keras.Model:
    """Position embeddings, then residual blocks of a depthwise convolution and a gate."""
    ids = keras.Input((None,), dtype="int32", ragged=True, name="words")
    places = layers.Embedding(LONGEST, WIDTH)(SequencePositions()(ids))
    x = layers.Add()([layers.Embedding(words, WIDTH)(ids), places])
    for _ in range(2):
        y = SequenceConv(WIDTH, 5, groups=WIDTH)(x)
        value, gate = PerStep(layers.Dense(WIDTH))(y), PerStep(layers.Dense(WIDTH, "sigmoid"))(y)
        x = layers.Add()([x, PerStep(layers.Multiply())([value, gate])])
    return keras.Model(ids, layers.Dense(classes)(layers.Dropout(0.5)(SequencePool()(x))))


def attention_cnn(words: int, classes: int) -> keras.Model:
    """Each step is weighed by how it fits the row's maximum. The classifier sees both pools."""
    ids = keras.Input((None,), dtype="int32", ragged=True, name="words")
    x = SequenceConv(WIDTH, 3, activation="relu")(layers.Embedding(words, WIDTH)(ids))
    peaks = SequencePool()(x)
    scores = PerStep(layers.Dot(-1))([x, SequenceExpand()([layers.Dense(WIDTH)(peaks), x])])
    x = SequencePool("sum")(PerStep(layers.Multiply())([x, SequenceSoftmax()(scores)]))
    x = layers.Concatenate()([peaks, x])
    return keras.Model(ids, layers.Dense(classes)(layers.Dropout(0.5)(x)))


def document_cnn(words: int, classes: int) -> keras.Model:
    """On `[documents, (sentences), (words)]`: a CNN over each sentence, then one over those."""
    ids = keras.Input((None, None), dtype="int32", ragged=True, name="words")
    x = PerStep(layers.Embedding(words, WIDTH))(ids)  # alone, it is slow to trace on nested rows
    for _ in range(2):
        x = SequencePool()(SequenceConv(WIDTH, 3, activation="relu")(x))
    return keras.Model(ids, layers.Dense(classes)(layers.Dropout(0.5)(x)))


def lstm_tagger(words: int, classes: int) -> keras.Model:
    """A CNN into a bidirectional LSTM, with logits for each word. Train it with `PerStepLoss`."""
    ids = keras.Input((None,), dtype="int32", ragged=True, name="words")
    x = PerStep(layers.Dropout(0.3))(layers.Embedding(words, WIDTH)(ids))
    x = SequenceConv(WIDTH, 3, activation="relu")(x)
    x = OnPadded(layers.Bidirectional(layers.LSTM(WIDTH // 2, return_sequences=True)))(x)
    return keras.Model(ids, PerStep(layers.Dense(classes))(x))


MODELS = [dynamic_cnn, pyramid_cnn, gated_cnn, attention_cnn, document_cnn, lstm_tagger]

if __name__ == "__main__":
    for make in MODELS:
        print(make.__name__)
        make(10_000, 5).summary()
