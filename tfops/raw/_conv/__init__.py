"""Convolution over ragged rows: the ops in `conv` and `transpose`, and their designs."""
