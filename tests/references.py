"""The ops as slow NumPy loops, written from their definitions. Ragged batches are lists of rows."""

import itertools

import numpy as np


def as_matrix(weight, dim):
    axes = np.atleast_1d(dim)
    moved = np.moveaxis(weight, axes, range(len(axes)))
    return moved.reshape(np.prod(moved.shape[: len(axes)]), -1)


def spectral_norm(weight, u, v, dim=0, **options):
    return _normalised(weight, as_matrix(weight, dim), u, v, **options)


def operator_norm(weight, u, v, operator, **options):
    columns = [operator(weight, x.reshape(v.shape)).ravel() for x in np.eye(v.size)]
    return _normalised(weight, np.stack(columns, 1), u, v, **options)


def _normalised(weight, matrix, u, v, power_iters=1, eps=1e-12, max_norm=None, tolerance=None):
    u, v = np.ravel(u), np.ravel(v)
    if tolerance:
        u = np.linalg.svd(matrix)[0][:, 0]
    for _ in range(power_iters):
        v = matrix.T @ u / (np.linalg.norm(matrix.T @ u) + eps)
        u = matrix @ v / (np.linalg.norm(matrix @ v) + eps)
    sigma = u @ matrix @ v
    return weight * (1 / sigma if max_norm is None else min(1, max_norm / sigma)), u, v, sigma


def shuffle_channel(x, group=1, data_format="channels_first"):
    axis = 1 if data_format == "channels_first" else -1
    per_group = x.shape[axis] // group
    return np.take(x, [g * per_group + i for i in range(per_group) for g in range(group)], axis)


def sequence_conv(
    x,
    filter,
    padding_data=None,
    context_length=3,
    context_start=0,
    context_stride=1,
    dilation=1,
    padding=None,
    groups=1,
    initial_state=None,
):
    if initial_state is not None:
        rows = [np.concatenate(pair) for pair in zip(initial_state, x, strict=True)]
        sizes = (context_length, 0, context_stride, dilation)
        return sequence_conv(rows, filter, None, *sizes, "valid", groups)
    if isinstance(padding, int):
        context_start = -padding
    span = (context_length - 1) * dilation + 1
    up = max(0, -context_start)

    def read(row, j):
        if 0 <= j < len(row):
            return row[j]
        if padding_data is None:
            return np.zeros(row.shape[1])
        return padding_data[up + j if j < 0 else up + j - len(row)]

    def multiply(window):
        pairs = zip(np.split(np.array(window), groups, 1), np.split(filter, groups, 1), strict=True)
        return np.concatenate([steps.ravel() @ part for steps, part in pairs])

    def convolve(row):
        firsts = np.arange(0, len(row), context_stride) + context_start
        if padding == "valid":
            firsts = firsts[firsts + span <= len(row)]
        elif isinstance(padding, int) and len(row):
            count = max(0, (len(row) + 2 * padding - span) // context_stride + 1)
            firsts = np.arange(count) * context_stride - padding
        elif padding == "same" and len(row):
            firsts -= max(firsts[-1] + span - len(row), 0) // 2
        outputs = [
            multiply([read(row, t + k * dilation) for k in range(context_length)]) for t in firsts
        ]
        return np.reshape(outputs, (len(outputs), filter.shape[1]))

    return [convolve(row) for row in x]


def sequence_pool(x, pool_type, pad_value=0.0):
    reduce = {
        "sum": lambda row: row.sum(0),
        "average": lambda row: row.mean(0),
        "sqrt": lambda row: row.sum(0) / np.sqrt(len(row)),
        "max": lambda row: row.max(0),
        "first": lambda row: row[0],
        "last": lambda row: row[-1],
    }[pool_type]
    return np.array([reduce(row) if len(row) else np.full(row.shape[1:], pad_value) for row in x])


def sequence_window_pool(x, pool_size=2, strides=None, padding="valid", pool_type="max"):
    def pool(row):
        firsts = np.arange(0, len(row), strides or pool_size)
        if padding == "valid":
            firsts = firsts[firsts + pool_size <= len(row)]
        elif len(row):
            firsts -= max(firsts[-1] + pool_size - len(row), 0) // 2
        windows = [row[max(t, 0) : t + pool_size] for t in firsts]
        outputs = [w.max(0) if pool_type == "max" else w.mean(0) for w in windows]
        return np.reshape(outputs, (len(outputs), *row.shape[1:]))

    return [pool(row) for row in x]


def sequence_conv_pool(x, filter, bias, activation, pool_type="max", pad_value=0.0, **options):
    outputs = [activation(row + bias) for row in sequence_conv(x, filter, **options)]
    return sequence_pool(outputs, pool_type, pad_value)


def sequence_top_k(x, k, pad_value=0.0):
    def pick(column):
        best = sorted(sorted(range(len(column)), key=lambda i: -column[i])[:k])
        return [*column[best], *[pad_value] * (k - len(best))]

    return np.array([np.transpose([pick(column) for column in row.T]) for row in x])


def sequence_softmax(x):
    powers = [np.exp(row - row.max(0, initial=-np.inf)) for row in x]
    return [row / row.sum(0) for row in powers]


def sequence_expand(x, y):
    return [np.repeat(vector[None], len(row), 0) for vector, row in zip(x, y, strict=True)]


def sequence_positions(x):
    return [np.arange(len(row)) for row in x]


def _one_tree(nodes, children, filter, max_depth=2, coefficients="paddle"):
    result = np.zeros((len(nodes), *filter.shape[2:]))
    for node in range(len(children)):
        window = [(node, 0, 0.5)]
        for member, d, p in window:
            if coefficients == "paddle":
                top = (max_depth - d) / max_depth
                left = (1 - top) * p
                right = (1 - top) * (1 - left)
            else:
                top = (max_depth - 1 - d) / (max_depth - 1)
                right = (1 - top) * p
                left = (1 - top) * (1 - right)
            mixed = left * filter[:, 0] + right * filter[:, 1] + top * filter[:, 2]
            result[node] += np.tensordot(nodes[member], mixed, 1)
            if d + 1 < max_depth:
                n = len(children[member])
                for i, child in enumerate(children[member]):
                    window.append((child, d + 1, i / (n - 1) if n > 1 else 0.5))
    return result


def tree_conv(nodes_vector, edge_set, filter, **options):
    results = []
    for nodes, rows in zip(nodes_vector, edge_set, strict=True):
        edges = [(parent - 1, child - 1) for parent, child in rows if parent]
        children = [[c for p, c in edges if p == node] for node in range(len(edges) + 1)]
        results.append(_one_tree(nodes, children, filter, **options))
    return np.array(results)


def ragged_tree_conv(nodes, parents, filter, edge_set=None, **options):
    if edge_set is not None:
        pairs = zip(nodes, edge_set, strict=True)
        return [tree_conv([row], [edges], filter, **options)[0] for row, edges in pairs]
    return [
        _one_tree(row, [np.flatnonzero(up == i) for i in range(len(row))], filter, **options)
        for row, up in zip(nodes, parents, strict=True)
    ]


def _forests(nodes, parents, edge_set):
    """For each row: its nodes, its roots, and each node's children in order."""
    for row, links in zip(nodes, parents if edge_set is None else edge_set, strict=True):
        if edge_set is None:
            edges = [(parent, child) for child, parent in enumerate(links) if parent >= 0]
        else:
            edges = [(parent - 1, child - 1) for parent, child in links if parent]
        roots = sorted(set(range(len(row))) - {child for _, child in edges})
        yield row, roots, [[c for p, c in edges if p == node] for node in range(len(row))]


def _positions(siblings):
    n = len(siblings)
    return [(child, i / (n - 1) if n > 1 else 0.5) for i, child in enumerate(siblings)]


def tree_parent(nodes, parents, edge_set=None):
    def move(row, roots, children):
        result = np.zeros_like(row)
        for node, below in enumerate(children):
            result[below] = row[node]
        return result

    return [move(*forest) for forest in _forests(nodes, parents, edge_set)]


def tree_coding(nodes, parents, filter, bias, combination, edge_set=None):
    def code(row, roots, children):
        def leaves(node):
            return sum(map(leaves, children[node])) or 1

        result = row.copy()
        for node in np.flatnonzero([len(below) for below in children]):
            terms = [
                leaves(child) / leaves(node) * row[child] @ ([1 - p, p] @ filter)
                for child, p in _positions(children[node])
            ]
            coded = np.tanh(sum(terms) + bias)
            result[node] = row[node] @ combination[:, 0] + coded @ combination[:, 1]
        return result

    return [code(*forest) for forest in _forests(nodes, parents, edge_set)]


def tree_lstm(
    nodes,
    parents,
    kernel,
    recurrent_kernel,
    bias=0,
    branching=None,
    edge_set=None,
    return_state=False,
):
    """Equations 2 to 8 of Tai et al., or with `branching` their 9 to 14, node by node.

    With `return_state`, each node has `h` and `c` side by side.
    """
    units, n = kernel.shape[1] // 4, branching or 1
    u_i, *u_f, u_c, u_o = np.split(recurrent_kernel, n + 3, 1)

    def sigmoid(x):
        return 1 / (1 + np.exp(-x))

    def run(row, roots, children):
        result = np.zeros((len(row), units), kernel.dtype)
        cells = result.copy()

        def memory(node):
            memories = [memory(child) for child in children[node]]
            hs = result[children[node]]
            below = np.pad(hs, [(0, n - len(hs)), (0, 0)]).ravel() if branching else hs.sum(0)
            i, f, new, o = np.split(row[node] @ kernel + bias, 4)
            c = sigmoid(i + below @ u_i) * np.tanh(new + below @ u_c)
            for k, of_child in enumerate(memories):
                c += sigmoid(f + (below @ u_f[k] if branching else hs[k] @ u_f[0])) * of_child
            result[node], cells[node] = sigmoid(o + below @ u_o) * np.tanh(c), c
            return c

        for root in roots:
            memory(root)
        return np.concatenate([result, cells], 1) if return_state else result

    return [run(*forest) for forest in _forests(nodes, parents, edge_set)]


def tree_pool(nodes, parents, pool_type="max", top_fraction=0.6, pad_value=0.0, edge_set=None):
    def pool(row, roots, children):
        def under(node, depth, p):
            yield node, depth, p
            for child, own in _positions(children[node]):
                yield from under(child, depth + 1, own if depth == 0 else p)

        if pool_type == "root":
            return sequence_pool([row[roots]], "average", pad_value)[0]
        if pool_type != "three_way":
            return sequence_pool([row], pool_type.replace("mean", "average"), pad_value)[0]
        found = [x for root in roots for x in under(root, 0, np.nan)]
        cut = round(top_fraction * (1 + max((d for _, d, _ in found), default=0)), 9)
        top = [node for node, d, _ in found if d < cut]
        left = [node for node, d, p in found if d >= cut and p <= 0.5]
        right = [node for node, d, p in found if d >= cut and p >= 0.5]
        return sequence_pool([row[top], row[left], row[right]], "max", pad_value).ravel()

    return np.array([pool(*forest) for forest in _forests(nodes, parents, edge_set)])


def reshape(x, shape):
    values = np.concatenate(x) if isinstance(x, list) else x
    result = values.reshape([values.shape[i] if n == 0 else n for i, n in enumerate(shape)])
    if isinstance(x, list) and len(result) == len(values):
        return np.split(result, np.cumsum([len(row) for row in x])[:-1])
    return result


def sequence_conv_transpose(
    x,
    filter,
    like=None,
    strides=1,
    dilation=1,
    padding="same",
    output_padding=0,
    initial_state=None,
):
    span, rows = (len(filter) - 1) * dilation + 1, []
    for i, row in enumerate(x):
        first, length = 0, len(row) * strides
        if padding == "same":
            first = max(span - strides, 0) // 2
        elif padding == "valid":
            length += max(span - strides, 0)
        elif padding != "causal":
            first, length = padding, (len(row) - 1) * strides + span - 2 * padding + output_padding
        length = len(like[i]) if like is not None else max(length, 0) if len(row) else 0
        if initial_state is not None:
            first, row = len(initial_state[i]) * strides, np.concatenate([initial_state[i], row])
        rows.append(np.zeros((length, filter.shape[1])))
        for t, k in np.ndindex(len(row), len(filter)):
            if 0 <= (j := t * strides + k * dilation - first) < length:
                rows[-1][j] += filter[k] @ row[t]
    return rows


def sequence_up_sampling(x, size=2, like=None):
    rows = [np.repeat(row, size, 0) for row in x]
    if like is None:
        return rows
    return [y[: len(z)] for y, z in zip(sequence_pad(rows, (0, size - 1)), like, strict=True)]


def sequence_pad(x, padding=1):
    return [np.pad(row, [np.broadcast_to(padding, 2)] + [(0, 0)] * (row.ndim - 1)) for row in x]


def sequence_group_norm(x, gamma, beta, groups, epsilon=1e-3):
    def normalised(part):
        return (part - part.mean()) / np.sqrt(part.var() + epsilon) if len(part) else part

    rows = [np.concatenate([normalised(y) for y in np.split(row, groups, -1)], -1) for row in x]
    return [row * gamma + beta for row in rows]


def sequence_gather(x, indices):
    rows = [np.concatenate([row, np.zeros((1, row.shape[1]))]) for row in x]
    return [row[picks] for row, picks in zip(rows, indices, strict=True)]


def sequence_nest(x, ids, like=None):
    """The innermost rows, in order."""
    counts = [own.max(initial=-1) + 1 for own in ids] if like is None else map(len, like)
    return [row[own == i] for row, own, n in zip(x, ids, counts, strict=True) for i in range(n)]


def sequence_unnest(x):
    return [np.concatenate([x[0][0][:0], *rows]) for rows in x]


def ctc_loss(labels, logits, blank):
    """One row's loss, as a sum over every way to give each frame a class."""
    chances = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    total = 0
    for path in itertools.product(range(logits.shape[1]), repeat=len(logits)):
        if [x for x, _ in itertools.groupby(path) if x != blank] == list(labels):
            total += np.prod([chances[t, x] for t, x in enumerate(path)])
    return -np.log(total)
