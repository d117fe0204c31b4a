"""The true norm at every step of a GAN with a fast discriminator, and what a step costs.

Both networks learn scikit-learn's 8x8 digits with a hinge loss, in batches of 64. The discriminator
has Adam at 4e-3, and at the end takes its moving averages. Norms are by SVD, of the explicit matrix
for a convolution.

The second table times a training step of the CIFAR-10 discriminator of Miyato et al.
(arXiv:1802.05957, table 3), on random images in batches of 64.
"""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import functools
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from sklearn.datasets import load_digits
from timing import header, row, seconds

import tfops

STEPS = 600
DIGITS = (load_digits().data / 8 - 1).astype("float32")
RELU = {"activation": "leaky_relu"}
HIDDEN = {
    "Dense, 128 wide": lambda: [layers.Dense(128, **RELU) for _ in range(2)],
    "Dense, 256 wide": lambda: [layers.Dense(256, **RELU) for _ in range(2)],
    "Conv2D, operator norm": lambda: [
        layers.Reshape((8, 8, 1)),
        layers.Conv2D(4, 3, padding="same", **RELU),
        layers.Conv2D(32, 3, 2, padding="same", **RELU),
        layers.Flatten(),
    ],
}


class Gan:
    def __init__(self, kind: str, power_iterations: int | None) -> None:
        keras.utils.set_random_seed(0)
        hidden = [layers.Dense(128, **RELU) for _ in range(2)]
        self.generator = keras.Sequential([keras.Input((16,)), *hidden, layers.Dense(64, "tanh")])
        plain = keras.Sequential([keras.Input((64,)), *HIDDEN[kind](), layers.Dense(1)])
        self.critic = tfops.add_spectral_norm(
            plain, power_iterations=power_iterations, operator_norm=True
        )
        self.optimizers = [
            keras.optimizers.Adam(1e-4, 0.0, 0.99),
            keras.optimizers.Adam(4e-3, 0.0, 0.99, use_ema=True),
        ]
        self.step, self.matrices = tf.function(self._step), tf.function(self._matrices)

    def _step(self) -> None:
        real = tf.gather(DIGITS, tf.random.uniform([64], 0, len(DIGITS), tf.int32))
        with tf.GradientTape(persistent=True) as tape:
            images = tf.concat([real, self.generator(tf.random.normal([64, 16]))], 0)
            on_real, on_fake = tf.split(self.critic(images, training=True), 2)
            hinge = tf.reduce_mean(tf.nn.relu(1 - on_real) + tf.nn.relu(1 + on_fake))
            losses = [-tf.reduce_mean(on_fake), hinge]
        for model, loss, optimizer in zip(
            [self.generator, self.critic], losses, self.optimizers, strict=True
        ):
            weights = model.trainable_variables
            optimizer.apply(tape.gradient(loss, weights), weights)

    def _matrices(self) -> list[Any]:
        found = []
        for wrapper in (x for x in self.critic.layers if x.weights):
            layer, shape = wrapper.layer, wrapper.input.shape[1:]
            matrix = layer.kernel / wrapper.sigma["kernel"]
            if isinstance(layer, layers.Conv2D):
                basis = tf.reshape(tf.eye(np.prod(shape)), [-1, *shape])
                matrix = tf.reshape(layer.convolution_op(basis, matrix), [basis.shape[0], -1])
            found.append(matrix)
        return found

    def norm(self) -> float:
        return max(float(tf.linalg.svd(x, compute_uv=False)[0]) for x in self.matrices())


def cifar_steps() -> dict[str, Any]:
    """A training step of each form of the discriminator."""
    sizes = [
        (64, 3, 1),
        (64, 4, 2),
        (128, 3, 1),
        (128, 4, 2),
        (256, 3, 1),
        (256, 4, 2),
        (512, 3, 1),
    ]
    convolutions = [layers.Conv2D(*size, padding="same", **RELU) for size in sizes]
    plain = keras.Sequential(
        [keras.Input((32, 32, 3)), *convolutions, layers.Flatten(), layers.Dense(1)]
    )
    models = {
        "Plain": plain,
        "Default": tfops.add_spectral_norm(plain),
        "power_iterations=1": tfops.add_spectral_norm(plain, power_iterations=1),
    }
    batch = tf.random.normal([64, 32, 32, 3]), tf.sign(tf.random.normal([64, 1]))
    for model in models.values():
        model.compile(keras.optimizers.Adam(2e-4, 0.0, 0.9), "hinge")
    return {name: functools.partial(x.train_on_batch, *batch) for name, x in models.items()}


if __name__ == "__main__":
    header("Discriminator", "Sigma", "Highest norm", "After averaging", "Step, ms", "Ratio")
    for kind in HIDDEN:
        gans = {"power_iterations=1": Gan(kind, 1), "Default": Gan(kind, None)}
        steps = np.array(
            [[(seconds(x.step), x.norm()) for x in gans.values()] for _ in range(STEPS)]
        )
        times, norms = 1e3 * steps[10:, :, 0].mean(0), steps[..., 1].max(0)
        for (name, gan), time, norm in zip(gans.items(), times, norms, strict=True):
            gan.optimizers[1].finalize_variable_values(gan.critic.trainable_variables)
            row(kind, name, f"{norm:.3f}", f"{gan.norm():.3f}", time, time / times[0])

    header("CIFAR-10 discriminator", "First step, s", "Later steps, ms", "Ratio")
    runs = cifar_steps()
    steps = np.array([[seconds(run) for run in runs.values()] for _ in range(30)])
    times = 1e3 * np.median(steps[3:], 0)
    for name, first, time in zip(runs, steps[0], times, strict=True):
        row(name, first, time, time / times[0])
