"""Writing a SavedModel so that a failure leaves an earlier one whole."""

import uuid
from typing import Any

import tensorflow as tf

# A server loads a folder as soon as it holds this file.
GRAPH = "saved_model.pb"


def save(root: Any, signatures: dict[str, Any], path: str) -> None:
    """Save in a scratch folder, then move each entry to `path`. Other files in `path` stay.

    The scratch folder is inside `path`, since files can't be moved onto another file system.
    """
    files = tf.io.gfile
    existed = files.exists(path)
    if existed and not files.isdir(path):
        raise ValueError(f"`path` must be a directory. Received: the file {path!r}")
    scratch = files.join(path, f".{uuid.uuid4().hex}.tmp")
    new, old = files.join(scratch, "new"), files.join(scratch, "old")
    files.makedirs(old)
    moves: list[tuple[str, str]] = []
    try:
        tf.saved_model.save(root, new, signatures=signatures)
        entries = sorted(files.listdir(new), key=lambda entry: entry == GRAPH)
        # The old graph leaves first, and the new one comes last.
        taken = [entry for entry in reversed(entries) if files.exists(files.join(path, entry))]
        if taken and not tf.saved_model.contains_saved_model(path):
            raise ValueError(
                f"`path` must not hold {taken}, unless from an earlier export. Received: {path!r}"
            )
        for names, source, target in ((taken, path, old), (entries, new, path)):
            for entry in names:
                move = (files.join(source, entry), files.join(target, entry))
                files.rename(*move)
                moves.append(move)
    except BaseException:
        for source, target in reversed(moves):
            files.rename(target, source)
        # If restoring the old files failed, this isn't reached, so they are never lost.
        files.rmtree(scratch if existed or len(files.listdir(path)) > 1 else path)
        raise
    files.rmtree(scratch)
