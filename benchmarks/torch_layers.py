"""What PyTorch users write for the layers of the sweep. Each gives a function to time."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from shapes import Conv
from torch.nn import functional

Run = Callable[[], Any]


def _run(
    forward: Callable[..., Any], training: bool, *shapes: tuple[int, ...], scale: float = 1
) -> Run:
    sources = [(scale * torch.randn(shape)).requires_grad_(training) for shape in shapes]

    def run() -> Any:
        y = forward(*sources)
        return torch.autograd.grad(y, sources, y) if training else y

    return run


def convolution(s: Conv, training: bool) -> Run:
    """Channels first, as PyTorch prefers, with no padding but the window's."""

    def forward(x: Any, w: Any, bias: Any) -> Any:
        reach = (s.size - 1) * s.dilation // 2
        return functional.conv1d(x, w, bias, s.stride, reach, s.dilation, s.groups).relu()

    weights = [(s.filters, s.features // s.groups, s.size), (s.filters,)]
    return _run(forward, training, (s.rows, s.features, s.length), *weights)


def pool(name: str, rows: int, length: int, features: int, training: bool) -> Run:
    forward = {
        "max": lambda x: x.max(2).values,
        "mean": lambda x: x.mean(2),
        "window max": lambda x: functional.max_pool1d(x, 3, 2),
        "window mean": lambda x: functional.avg_pool1d(x, 3, 2),
        "top 4": lambda x: x.gather(2, x.topk(4).indices.sort().values),
    }[name]
    return _run(forward, training, (rows, features, length))


def tree(name: str, links: list[np.ndarray], features: int, units: int, training: bool) -> Run:
    """`links` are each node's flat parent and its position `p`, which cost PyTorch nothing."""
    if name == "TreeLSTM":
        return tree_lstm(links[0], features, units, training)
    parent, p = map(torch.from_numpy, links)
    above, row = parent + 1, (parent < 0).cumsum(0) - 1

    def to_parents(x: Any) -> Any:
        return x.new_zeros(len(x) + 1, x.shape[1]).index_add(0, above, x)[1:]

    def convolve(x: Any, w: Any, bias: Any) -> Any:
        depth = int(name.split()[-1])
        left, right, top = (x @ w).chunk(3, 1)
        carried = 0
        for side in np.arange(depth - 1, 0, -1) / depth:
            terms = side * p * left + side * (1 - side * p) * right + (1 - side) * top
            carried = to_parents(carried + terms)
        return (carried + top + bias).relu()

    def code(x: Any, w: Any, combination: Any, bias: Any) -> Any:
        """With equal shares for the children, which saves counting their leaves."""
        codes = (to_parents(torch.cat([(1 - p) * x, p * x], 1)) @ w + bias).tanh()
        inner = to_parents(torch.ones_like(p)) > 0
        return torch.where(inner, torch.cat([x, codes], 1) @ combination, x)

    def pooled(x: Any) -> Any:
        peaks = x.new_zeros(int(row[-1]) + 1, features)
        return peaks.scatter_reduce(0, row[:, None].expand_as(x), x, "amax", include_self=False)

    forward, *weights = {
        "TreeConv": (convolve, (features, 3 * units), (units,)),
        "TreeCoding": (code, *[(2 * features, features)] * 2, (features,)),
        "TreePool": (pooled,),
        "TreeParent": (lambda x: functional.pad(x, (0, 0, 1, 0)).index_select(0, above),),
    }[name.split(",")[0]]
    return _run(forward, training, (len(parent), features), *weights)


def tree_lstm(parent: np.ndarray, features: int, units: int, training: bool) -> Run:
    """Child-sum, one step for each height. The levels and their children cost PyTorch nothing."""
    levels = [tuple(map(torch.from_numpy, level)) for level in by_height(parent)]

    def forward(x: Any, w: Any, u: Any, w_f: Any, u_f: Any, bias: Any, bias_f: Any) -> Any:
        hs, cs = x.new_empty(len(x), units), x.new_empty(len(x), units)
        for nodes, children, above in levels:
            own = x.index_select(0, nodes)
            gates, kept = torch.addmm(bias, own, w), 0
            if len(children):
                h, c = hs.index_select(0, children), cs.index_select(0, children)
                gates = torch.addmm(gates, x.new_zeros(len(own), units).index_add_(0, above, h), u)
                f = torch.addmm(torch.addmm(bias_f, own, w_f).index_select(0, above), h, u_f)
                kept = x.new_zeros(len(own), units).index_add_(0, above, f.sigmoid() * c)
            i, new, o = gates.chunk(3, 1)
            c = i.sigmoid() * new.tanh() + kept
            hs[nodes], cs[nodes] = o.sigmoid() * c.tanh(), c
        return hs

    kernels = [(rows, n * units) for n in (3, 1) for rows in (features, units)]
    shapes = [(len(parent), features), *kernels, (3 * units,), (units,)]
    return _run(forward, training, *shapes, scale=0.1)


def by_height(parent: np.ndarray) -> list[tuple[np.ndarray, ...]]:
    """For each height: its nodes, their children, and each child's parent among those nodes."""
    height = np.zeros(len(parent) + 1, int)  # with a last entry for the roots' parent, -1
    for node in reversed(range(len(parent))):  # parents come before their children
        height[parent[node]] = max(height[parent[node]], height[node] + 1)
    height[-1], levels = -1, []
    for level in range(height.max() + 1):
        nodes, children = (np.flatnonzero(x == level) for x in (height, height[parent]))
        levels.append((nodes, children, np.searchsorted(nodes, parent[children])))
    return levels
