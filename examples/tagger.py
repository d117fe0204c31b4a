"""`tagger.py FILE.conllu`: a part-of-speech tagger on ragged sentences, beside a padded Conv1D one.

A third tagger also runs TreeConv over the file's dependency trees. Take any treebank from Universal
Dependencies; every fifth sentence is held out.
"""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import tfops
from tfops.layers import PerStep, SequenceConv, TreeConv

LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def read(path: str) -> tuple[tf.RaggedTensor, tf.RaggedTensor, tf.RaggedTensor]:
    """The words, their parents and their tags."""
    trees, tags = [], []
    for block in Path(path).read_text(encoding="utf-8-sig").split("\n\n"):
        lines = [line.split("\t") for line in block.split("\n")]
        if words := [line for line in lines if line[0].isdigit()]:  # not comments or ranges
            heads = [int(word[6]) for word in words]
            trees.append(tfops.trees.from_heads([word[1].lower() for word in words], heads))
            tags.append([word[3] for word in words])
    return *tfops.trees.batch(trees), tf.ragged.constant(tags)


def lookups(words: tf.RaggedTensor, tags: tf.RaggedTensor) -> tuple[keras.Layer, keras.Layer]:
    """Words seen once stay unknown, so that the unknown word's vector trains too."""
    seen, counts = np.unique(words.values, return_counts=True)
    return (
        layers.StringLookup(vocabulary=seen[counts > 1].tolist(), mask_token=""),
        layers.StringLookup(vocabulary=np.unique(tags.values).tolist(), num_oov_indices=0),
    )


def ragged_tagger(words: int, tags: int, use_trees: bool) -> keras.Model:
    ids, parents = (keras.Input((None,), dtype="int32", ragged=True) for _ in range(2))
    x = PerStep(layers.Dropout(0.3))(layers.Embedding(words, 64)(ids))
    x = SequenceConv(128, 3, activation="relu")(x)
    if use_trees:
        x = TreeConv(128, activation="relu")([x, parents])
    x = PerStep(layers.Dense(tags))(x)
    model = keras.Model([ids, parents] if use_trees else ids, x)
    model.compile(keras.optimizers.Adam(3e-3), tfops.PerStepLoss(LOSS))
    return model


def padded_tagger(words: int, tags: int) -> keras.Model:
    model = keras.Sequential(
        [
            keras.Input((None,), dtype="int32"),
            layers.Embedding(words, 64),
            layers.Dropout(0.3),
            layers.Conv1D(128, 3, padding="same", activation="relu"),
            layers.Dense(tags),
        ]
    )
    model.compile(keras.optimizers.Adam(3e-3), LOSS)
    return model


def main(path: str) -> None:
    words, parents, tags = read(path)
    is_test = np.arange(words.shape[0]) % 5 == 0
    word_ids, tag_ids = lookups(tf.ragged.boolean_mask(words, ~is_test), tags)
    sizes = word_ids.vocabulary_size(), tag_ids.vocabulary_size()
    data = (word_ids(words), parents, tag_ids(tags))
    (x, up, y), (x_test, up_test, y_test) = (
        [tf.ragged.boolean_mask(part, rows) for part in data] for rows in (~is_test, is_test)
    )

    for name in ("Conv1D", "SequenceConv", "SequenceConv and TreeConv"):
        scores = []
        for seed in range(3):
            keras.utils.set_random_seed(seed)
            if name == "Conv1D":
                model, real = padded_tagger(*sizes), tf.ones_like(x, "float32").to_tensor()
                model.fit(x.to_tensor(), y.to_tensor(), sample_weight=real, epochs=8, verbose=0)
                guess = tf.RaggedTensor.from_tensor(model(x_test.to_tensor()), x_test.row_lengths())
            else:
                model = ragged_tagger(*sizes, use_trees := "Tree" in name)
                model.fit([x, up] if use_trees else x, y, epochs=8, verbose=0)
                guess = model([x_test, up_test] if use_trees else x_test)
            scores.append(float(tfops.PerStepMetric("accuracy")(y_test, guess)))
        print(f"{name}: accuracy {np.mean(scores):.3f} ({min(scores):.3f} to {max(scores):.3f})")


if __name__ == "__main__":
    main(sys.argv[1])
