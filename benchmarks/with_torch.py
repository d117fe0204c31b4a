"""The PyTorch contender, with the interface of `with_tensorflow`."""

from collections.abc import Callable
from typing import Any

import torch
from with_tensorflow import Arrays, Prepare, flat_links, pick_padded
from workloads import GROUPED, IMAGES, KERNELS, SEQUENCES, TREES, WINDOWS


def pytorch(name: str) -> Prepare:
    if name in SEQUENCES or name in GROUPED:
        return _padded_conv1d
    if name in WINDOWS:
        return lambda arrays: _padded_pool(arrays, *WINDOWS[name])
    if name in TREES:
        return lambda arrays: _index_add(arrays, TREES[name][3])
    if name in KERNELS:
        return _spectral_norm
    return lambda arrays: _shuffle(arrays, IMAGES[name][1], name.endswith("_last"))


def _step(forward: Callable[[], Any], g: Any, *sources: Any) -> Callable[[], Any]:
    for source in sources:
        source.requires_grad_()

    def step() -> list[Any]:
        output = forward()
        return [output.detach(), *torch.autograd.grad(output, sources, g)]

    return step


def _padded_conv1d(arrays: Arrays) -> Callable[[], Any]:
    g, x, w = map(torch.from_numpy, pick_padded(arrays))

    def forward() -> Any:
        options = {"padding": "same", "groups": x.shape[2] // w.shape[1]}
        return torch.nn.functional.conv1d(x.mT, w.permute(2, 1, 0), **options).mT

    return _step(forward, g, x, w)


def _padded_pool(arrays: Arrays, kind: str, size: int, stride: int) -> Callable[[], Any]:
    """As images with channels last, so that nothing is transposed."""
    g, x = map(torch.from_numpy, pick_padded(arrays))
    pool = torch.nn.functional.max_pool2d if kind == "max" else torch.nn.functional.avg_pool2d

    def forward() -> Any:
        images = x[:, None].permute(0, 3, 1, 2)
        return pool(images, (1, size), (1, stride)).permute(0, 2, 3, 1)[:, 0]

    return _step(forward, g, x)


def _index_add(arrays: Arrays, depth: int) -> Callable[[], Any]:
    g, x, w = (torch.from_numpy(arrays[key]) for key in "gxw")
    parent, p = map(torch.from_numpy, flat_links(arrays))

    def forward() -> Any:
        left, right, top = (x @ w.flatten(1)).chunk(3, 1)
        carried = 0
        for d in range(depth - 1, 0, -1):
            side = d / depth
            carried = carried + side * p * left + side * (1 - side * p) * right + (1 - side) * top
            carried = x.new_zeros(len(x) + 1, top.shape[1]).index_add(0, parent + 1, carried)[1:]
        return carried + top

    return _step(forward, g, x, w)


def _spectral_norm(arrays: Arrays) -> Callable[[], Any]:
    """The hook version: it iterates in the same order as Paddle, so the outputs compare."""
    module, u = torch.nn.Identity(), torch.from_numpy(arrays["u"])
    module.weight = torch.nn.Parameter(torch.from_numpy(arrays["x"]))
    torch.nn.utils.spectral_norm(module)

    def forward() -> Any:
        module.weight_u.copy_(u)
        module(u)
        return module.weight

    return _step(forward, torch.from_numpy(arrays["g"]), module.weight_orig)


def _shuffle(arrays: Arrays, groups: int, last: bool) -> Callable[[], Any]:
    g, x = (torch.from_numpy(arrays[key]) for key in "gx")

    def forward() -> Any:
        if last:
            return torch.channel_shuffle(x.permute(0, 3, 1, 2), groups).permute(0, 2, 3, 1)
        return torch.channel_shuffle(x, groups)

    return _step(forward, g, x)
