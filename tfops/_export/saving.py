"""Writing a SavedModel so that a failure leaves an earlier one whole."""

import os
import uuid
from typing import Any

import tensorflow as tf


def save(root: Any, signatures: dict[str, Any], path: str) -> None:
    """Save beside `path`, then move each entry in. Other files in `path` stay."""
    files = tf.io.gfile
    if files.exists(path) and not files.isdir(path):
        raise ValueError(f"`path` must be a directory. Received: the file {path!r}")
    scratch = f"{path.rstrip('/' + os.sep)}.{uuid.uuid4().hex}.tmp"
    new, old = files.join(scratch, "new"), files.join(scratch, "old")
    files.makedirs(old)
    moves: list[tuple[str, str]] = []
    try:
        tf.saved_model.save(root, new, signatures=signatures)
        entries = files.listdir(new)
        taken = [entry for entry in entries if files.exists(files.join(path, entry))]
        if taken and not tf.saved_model.contains_saved_model(path):
            raise ValueError(
                f"`path` must not hold {taken}, unless from an earlier export. Received: {path!r}"
            )
        files.makedirs(path)
        for names, source, target in ((taken, path, old), (entries, new, path)):
            for entry in names:
                move = (files.join(source, entry), files.join(target, entry))
                files.rename(*move)
                moves.append(move)
    except BaseException:
        for source, target in reversed(moves):
            files.rename(target, source)
        # If restoring the old files failed, this isn't reached, so they are never lost.
        files.rmtree(scratch)
        raise
    files.rmtree(scratch)
