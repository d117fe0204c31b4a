"""The channel shuffle as a layer."""

from typing import Any

import keras

from tfops import raw
from tfops._core import checks, mode
from tfops._keras.base import BaseLayer, register
from tfops._keras.shapes import Shape, is_ragged
from tfops.raw._shuffle_channel import DATA_FORMATS, channel_axis


@register
class ShuffleChannel(BaseLayer):
    """ShuffleNet's channel shuffle, which lets grouped convolutions see each other's channels.

    Args:
        groups: The number of groups. It must divide the channels.
        data_format: `"channels_last"`, `"channels_first"`, or None for Keras's configured format.

    Shapes:
        `[batch, ..., channels]` or `[batch, channels, ...]`, which the output keeps.

    >>> tfops.layers.ShuffleChannel(2)(tf.constant([[0, 1, 2, 3, 4, 5]])).numpy()
    array([[0, 3, 1, 4, 2, 5]], dtype=int32)
    """

    _arguments = ("groups", "data_format")
    _treats_samples_alone = True

    def __init__(self, groups: int, *, data_format: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.groups = checks.integer("groups", groups, 1)
        if data_format is None:
            data_format = keras.config.image_data_format()
        self.data_format = checks.choice("data_format", data_format, DATA_FORMATS)

    def build(self, input_shape: Shape) -> None:
        self.compute_output_shape(input_shape)

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        with mode.for_layer(training):
            return raw.shuffle_channel(inputs, self.groups, data_format=self.data_format)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        channel_axis(input_shape, "groups", self.groups, self.data_format)
        return input_shape

    def compute_output_spec(
        self, inputs: keras.KerasTensor, training: bool | None = None
    ) -> keras.KerasTensor:
        shape = self.compute_output_shape(inputs.shape)
        return keras.KerasTensor(shape, inputs.dtype, ragged=is_ragged(inputs))
