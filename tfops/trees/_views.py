"""A tree as text, and as a picture."""

import html
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfops.trees._structure import depths, preorder

MOST_LINES, MOST_DRAWN, LONGEST_LABEL = 1000, 300, 40
CHARACTER, LINE, GAP = 7.3, 24, 18  # in pixels
ABOVE, BELOW = "#e66100", "#1a85ff"


class Svg(str):
    """The text of an SVG, which a notebook displays as the picture."""

    def _repr_svg_(self) -> str:
        return str(self)

    def __repr__(self) -> str:
        return f"<an SVG of {len(self):,} characters>"


def as_text(labels: Sequence[str], parents: Sequence[int], notes: Any) -> str:
    depth = depths(parents)
    if notes is not None:
        notes = np.asarray(notes)
        if notes.shape[:1] != (len(labels),):
            raise ValueError(
                f"`notes` must have one entry for each of the {len(labels)} nodes. "
                f"Received: shape {notes.shape}"
            )
        labels = [f"{label}: {_written(x)}" for label, x in zip(labels, notes, strict=True)]
    lines = ["  " * depth[i] + _printable(labels[i]) for i in preorder(parents)[:MOST_LINES]]
    return "\n".join(lines + _note(len(labels), MOST_LINES))


def as_svg(labels: Sequence[str], parents: Sequence[int], scores: Any) -> Svg:
    """Depth runs to the right. A first child is on its parent's line, and any other starts one."""
    shades, parts = _shades(scores, len(labels)), []
    ends: dict[int, tuple[float, int]] = {}  # the right edge and the middle of each box
    previous, y = None, -LINE // 2
    for node in preorder(parents)[:MOST_DRAWN]:
        y, previous = y + LINE * (parents[node] != previous), node
        x, label = 2.0, _printable(labels[node])
        if parents[node] >= 0:
            start, above = ends[parents[node]]
            x, path = start + GAP, f"M{start:.0f} {above}h{GAP // 2}V{y}h{GAP // 2}"
            parts.append(f'<path d="{path}" fill="none" stroke="#999"/>')
        label = label if len(label) <= LONGEST_LABEL else label[: LONGEST_LABEL - 1] + "…"
        width, shade = round(CHARACTER * len(label)) + 10, shades[node]
        ends[node] = (x + width, y)
        parts.append(
            f'<rect x="{x:.0f}" y="{y - 9}" width="{width}" height="18" rx="4" stroke="#999" '
            f'fill="{ABOVE if shade > 0 else BELOW}" fill-opacity="{0.85 * abs(shade):.2f}"/>'
            + _text(x + 5, y, label)
        )
    width = round(max((right for right, _ in ends.values()), default=0)) + 2
    for note in _note(len(labels), MOST_DRAWN):
        y, width = y + LINE, max(width, round(CHARACTER * len(note)) + 4)
        parts.append(_text(2, y, note))
    size = f'width="{width}" height="{y + LINE // 2}"'
    return Svg(
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {width} {y + LINE // 2}" '
        f'font-family="monospace" font-size="12" style="background:white">{"".join(parts)}</svg>'
    )


def _text(x: float, y: int, text: str) -> str:
    return f'<text x="{x:.0f}" y="{y + 4}">{html.escape(text)}</text>'


def _written(note: Any) -> str:
    if isinstance(note, np.ndarray):
        return " ".join(map(_written, note))
    if isinstance(note, bytes):
        return note.decode(errors="replace")
    return f"{note:.3g}" if isinstance(note, float | np.floating) else str(note)


def _printable(label: str) -> str:
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in label)


def _note(count: int, most: int) -> list[str]:
    return [f"... and {count - most:,} more nodes"] if count > most else []


def _shades(scores: Any, count: int) -> np.ndarray:
    """The scores, divided by the largest absolute value."""
    scores = np.zeros(count) if scores is None else np.asarray(scores, float)
    if scores.shape != (count,):
        raise ValueError(
            f"`scores` must have one number for each of the {count} nodes. "
            f"Received: shape {scores.shape}"
        )
    if (wrong := np.flatnonzero(~np.isfinite(scores))).size:
        raise ValueError(
            f"`scores` must be finite. Received: {scores[wrong[0]]} at index {wrong[0]}"
        )
    return scores / (np.abs(scores).max(initial=0) or 1)
