"""The two tree models of `whole.py` in PyTorch, with `index_add`, and their links given free."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from models import CLASSES, WORDS
from torch import nn
from torch_layers import by_height
from with_tensorflow import flat_links


class Tbcnn(nn.Module):
    """Its coding gives the children equal shares, which saves counting their leaves."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed, self.last = nn.Embedding(WORDS, width), nn.Linear(width, CLASSES)
        self.code, self.combine = nn.Linear(2 * width, width), nn.Linear(2 * width, width)
        self.conv = nn.Linear(width, 3 * width)

    def forward(self, ids: Any, parent: Any, p: Any, rows: int) -> Any:
        def to_parents(x: Any) -> Any:
            return x.new_zeros(len(x) + 1, x.shape[1]).index_add(0, parent + 1, x)[1:]

        x = self.embed(ids)
        codes = self.code(to_parents(torch.cat([(1 - p) * x, p * x], 1))).tanh()
        x = torch.where(
            to_parents(torch.ones_like(p)) > 0, self.combine(torch.cat([x, codes], 1)), x
        )
        left, right, top = self.conv(x).chunk(3, 1)
        x = (top + to_parents(p * left + (1 - p / 2) * right + top) / 2).relu()
        row = ((parent < 0).cumsum(0) - 1)[:, None].expand_as(x)
        return self.last(x.new_zeros(rows, x.shape[1]).scatter_reduce(0, row, x, "amax"))


class Tagger(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed, self.last = nn.Embedding(WORDS, width), nn.Linear(width, CLASSES)
        self.gates, self.forget = nn.Linear(2 * width, 3 * width), nn.Linear(2 * width, width)

    def forward(self, ids: Any, levels: list[tuple[Any, ...]]) -> Any:
        x = self.embed(ids)
        hs, cs = torch.zeros_like(x), torch.zeros_like(x)
        for nodes, children, above in levels:
            own, h, c = x[nodes], hs[children], cs[children]
            f = self.forget(torch.cat([own[above], h], 1)).sigmoid()
            below, kept = (torch.zeros_like(own).index_add_(0, above, y) for y in (h, f * c))
            i, new, o = self.gates(torch.cat([own, below], 1)).chunk(3, 1)
            c = i.sigmoid() * new.tanh() + kept
            hs[nodes], cs[nodes] = o.sigmoid() * c.tanh(), c
        return self.last(hs)


def trainer(name: str, width: int, on_gpu: bool) -> Callable[[Any, Any], Callable[[], Any]]:
    """A function from a batch to one training step on it."""
    device = "cuda" if on_gpu else "cpu"
    model = (Tbcnn if name == "TBCNN" else Tagger)(width).to(device)
    optimizer = torch.optim.Adam(model.parameters())

    def tensor(x: Any) -> Any:
        x = torch.from_numpy(np.array(getattr(x, "values", x)))
        return (x if x.is_floating_point() else x.long()).to(device)

    def prepare(inputs: Any, labels: Any) -> Callable[[], Any]:
        ids, parents = inputs
        parent, p = flat_links(
            {"splits": ids.row_splits.numpy(), "parents": parents.values.numpy()}
        )
        if name == "TBCNN":
            links = [tensor(parent), tensor(p), len(labels)]
        else:
            links = [[tuple(map(tensor, level)) for level in by_height(parent)]]
        ids, labels = tensor(ids), tensor(labels)

        def step() -> float:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(ids, *links), labels)
            loss.backward()
            optimizer.step()
            return loss.item()

        return step

    return prepare
