"""Every raw op, described once: sample calls, and bad calls with the message they must give."""

import dataclasses
import functools
import itertools

import numpy as np
import tensorflow as tf

from tests import helpers, references
from tests.axes import only
from tfops import raw

normal = functools.partial(helpers.normal, dtype="float64")
NORMS = ("spectral_norm", "operator_norm")


@dataclasses.dataclass
class Rows:
    """A ragged argument, as flat values and row splits."""

    values: np.ndarray
    splits: np.ndarray
    outer: tuple = ()  # the splits of a level above


def rows(lengths, *features):
    return Rows(normal(sum(lengths), *features), np.cumsum([0, *lengths]))


def id_rows(*lists, dtype="int64"):
    return Rows(
        np.array([x for row in lists for x in row], dtype), np.cumsum([0, *map(len, lists)])
    )


@dataclasses.dataclass
class Call:
    """A call of `raw.<op>`. The arrays of `arguments`, in order, are its `leaves`."""

    op: str
    label: str
    arguments: dict
    options: dict = dataclasses.field(default_factory=dict)
    constants: tuple = ()  # float arguments that take no gradient
    message: str = ""  # for a bad call, as is its `error`
    error: type = ValueError

    def __str__(self):
        return f"{self.op}-{self.label}"

    def leaves(self, floats="float64", ints="int64"):
        arrays = [x for v in self.arguments.values() for x in _parts(v)]
        return [tf.cast(x, floats if x.dtype.kind == "f" else ints) for x in arrays]

    def raw_leaves(self):
        return [tf.constant(x) for v in self.arguments.values() for x in _parts(v)]

    def sources(self):
        """The indices of the leaves that take a gradient."""
        named = [(name, x) for name, v in self.arguments.items() for x in _parts(v)]
        return [
            i
            for i, (name, x) in enumerate(named)
            if x.dtype.kind == "f" and name not in self.constants
        ]

    def specs(self, leaves):
        """Specs with the leading axes unknown, except for weights."""
        names = [name for name, v in self.arguments.items() for _ in _parts(v)]
        unknown = {
            "filter": 0,
            "padding_data": 0,
            "kernel": 0,
            "recurrent_kernel": 0,
            "bias": 0,
            "combination": 0,
            "gamma": 0,
            "beta": 0,
            "nodes_vector": 2,
            "edge_set": 2,
        }
        counts = [unknown.get(name, 1) for name in names]
        return [
            tf.TensorSpec([None] * n + x.shape[n:], x.dtype)
            for n, x in zip(counts, leaves, strict=True)
        ]

    def __call__(self, *leaves):
        make = functools.partial(tf.RaggedTensor.from_row_splits, validate=False)
        return self._apply(raw, leaves, make, tf)

    def flat(self, *leaves):
        return helpers.flat(self(*leaves))

    def reference(self, *leaves):
        arrays = [np.asarray(x) for x in leaves]
        arrays = [x if x.dtype.kind == "i" else x.astype("float64") for x in arrays]

        def make(x, splits):
            return [x[a:b] for a, b in itertools.pairwise(splits)]

        return self._apply(references, arrays, make, np)

    def flat_reference(self, *leaves):
        result = self.reference(*leaves)
        return np.concatenate(result) if isinstance(result, list) else result

    def _apply(self, module, leaves, make_rows, arrays):
        leaves = iter(leaves)
        arguments = {
            name: functools.reduce(make_rows, [next(leaves) for _ in _parts(v)])
            for name, v in self.arguments.items()
        }
        result = getattr(module, self.op)(**arguments, **self.options)
        if self.op not in NORMS:
            return result
        weight, _, _, sigma = result  # one output, through which both gradients flow
        return weight + (tf.cast(sigma, weight.dtype) if arrays is tf else sigma) / 4


def _parts(x):
    return [x.values, x.splits, *x.outer] if isinstance(x, Rows) else [np.asarray(x)]


def _spectral(label, shape, dim, **options):
    """Start from the singular vectors, where holding `u` and `v` constant is exact."""
    weight = normal(*shape)
    left, _, right = np.linalg.svd(references.as_matrix(weight, dim))
    arguments = {"weight": weight, "u": left[:, :1], "v": right[0]}
    return Call("spectral_norm", label, arguments, {"dim": dim, **options}, constants=("u", "v"))


def _outer(weight, x):
    """A linear map from `[n]` to `[n, 2]`, for tensors and for arrays."""
    return weight * x[:, None] + weight[::-1] * x[::-1][:, None] / 2


def _operator():
    weight = normal(3, 2)
    left, _, right = np.linalg.svd(np.stack([_outer(weight, x).ravel() for x in np.eye(3)], 1))
    arguments = {"weight": weight, "u": left[:, 0].reshape(3, 2), "v": right[0]}
    options = {"operator": _outer, "power_iters": 0}
    return Call("operator_norm", "outer", arguments, options, constants=("u", "v"))


def _conv(label, size, pad_rows=0, features=2, filters=3, **options):
    width = features // options.get("groups", 1)
    arguments = {"x": rows([3, 0, 1, 6, 2], features), "filter": normal(size * width, filters)}
    if pad_rows:
        arguments["padding_data"] = normal(pad_rows, features)
    return Call("sequence_conv", label, arguments, {"context_length": size, **options})


# Edges out of order, padding between them, a root that isn't node 1, and a lone node.
EDGES = np.array([[[3, 4], [0, 0], [3, 1], [1, 5], [3, 2]], [[0, 0]] * 5, [[0, 0]] * 4 + [[2, 1]]])
PADDED = {"nodes_vector": normal(3, 6, 2), "edge_set": EDGES, "filter": normal(2, 3, 2, 2)}
# A parent after its child, an empty row, and a forest.
PARENTS = id_rows([2, 2, -1, 2, 0, 4], [], [-1, -1, 1])
RAGGED = {"nodes": rows([6, 0, 3], 2), "parents": PARENTS, "filter": normal(2, 3, 2)}
NARROWING = {**RAGGED, "nodes": rows([6, 0, 3], 8), "filter": normal(8, 3, 1)}
BY_EDGES = {"nodes": rows([5, 1, 2], 2), "edge_set": EDGES, "filter": normal(2, 3, 2)}
TREES = {"nodes": RAGGED["nodes"], "parents": PARENTS}
CODING = {
    **RAGGED,
    "filter": normal(2, 2, 2),
    "bias": normal(2),
    "combination": normal(2, 2, 2, seed=1),
}
CHILD_SUM = {**TREES, "kernel": normal(2, 8), "recurrent_kernel": normal(2, 8, seed=1)}
N_ARY = {**CHILD_SUM, "recurrent_kernel": normal(6, 12), "bias": normal(8)}
SEQUENCES = {"x": rows([3, 0, 1, 4, 0], 2)}
CONV_POOL = {"x": rows([3, 0, 4], 2), "filter": normal(6, 3), "bias": normal(3)}
STREAM = {**SEQUENCES, "filter": normal(6, 3), "initial_state": normal(5, 4, 2)}
# With a stride of 3: cut a little, from no steps, the most, cut by more than a stride, and empty.
UP, LIKE = {**SEQUENCES, "filter": normal(5, 3, 2)}, rows([7, 2, 5, 4, 0], 1)
WORDS = {**SEQUENCES, "ids": id_rows([0, -1, 1], [], [-1], [1, 1, 3, -1], [])}
NESTED = dataclasses.replace(SEQUENCES["x"], outer=(np.array([0, 3, 3, 5]),))
NORM = {"x": rows([3, 0, 1, 4], 4), "gamma": normal(4), "beta": normal(4, seed=1)}


def _tanh(x):
    return (tf if tf.is_tensor(x) else np).tanh(x)


SAMPLES = [
    _spectral("first", (3, 2, 2), 0, power_iters=0),
    _spectral("middle", (2, 3, 2), 1, power_iters=0),
    _spectral("last", (2, 2, 3), -1, power_iters=0),
    _spectral("axes", (2, 3, 2), (0, 2), power_iters=0, max_norm=0.5),
    _spectral("tolerance", (3, 2, 2), 0, tolerance=1e-13, eps=0.0),
    _operator(),
    Call("shuffle_channel", "first", {"x": normal(2, 6, 2)}, {"group": 2}),
    Call(
        "shuffle_channel",
        "last",
        {"x": normal(2, 2, 6)},
        {"group": 3, "data_format": "channels_last"},
    ),
    _conv("centred", 3, context_start=-1),
    _conv("past", 2, pad_rows=3, filters=1, context_start=-3),
    _conv("narrowing", 2, filters=1, context_start=-1),
    _conv("strided", 3, pad_rows=4, context_start=-1, context_stride=2, dilation=2),
    _conv("valid", 3, padding="valid"),
    _conv("padded", 3, pad_rows=4, padding=2, context_stride=2),
    _conv("same", 3, padding="same", context_stride=2),
    _conv("grouped", 2, pad_rows=1, features=4, filters=6, context_stride=2, groups=2),
    _conv("narrow", 7, padding="same", context_stride=2),
    _conv("widening", 2, filters=5, context_start=-1),
    _conv("depthwise", 3, filters=2, padding="same", groups=2),
    Call(
        "sequence_window_pool", "max", SEQUENCES, {"pool_size": 3, "strides": 2, "padding": "same"}
    ),
    Call("sequence_window_pool", "mean", SEQUENCES, {"strides": 1, "pool_type": "mean"}),
    # A stride beyond the window's size makes a pool gather, as it does on a GPU.
    *(
        Call("sequence_window_pool", f"{kind}-apart", SEQUENCES, {"strides": 3, "pool_type": kind})
        for kind in ("max", "mean")
    ),
    Call("sequence_conv_pool", "tanh", CONV_POOL, {"activation": _tanh, "pad_value": -2.0}),
    Call("sequence_top_k", "three", SEQUENCES, {"k": 3, "pad_value": -2.0}),
    Call("sequence_softmax", "steps", SEQUENCES),
    Call("sequence_conv", "state", STREAM, {"padding": "causal", "dilation": 2}),
    Call("sequence_conv_transpose", "cut", {**UP, "like": LIKE}, {"strides": 3}, ("like",)),
    Call("sequence_conv_transpose", "dilated", UP, {"dilation": 2}),
    Call(
        "sequence_conv_transpose", "padded", UP, {"strides": 2, "padding": 1, "output_padding": 1}
    ),
    Call(
        "sequence_conv_transpose",
        "state",
        {**UP, "initial_state": normal(5, 2, 2)},
        {"strides": 2, "padding": "causal"},
    ),
    Call("sequence_up_sampling", "cut", {**SEQUENCES, "like": LIKE}, {"size": 3}, ("like",)),
    Call("sequence_up_sampling", "whole", SEQUENCES),
    Call("sequence_pad", "uneven", SEQUENCES, {"padding": (2, 1)}),
    Call("sequence_group_norm", "halves", NORM, {"groups": 2}),
    Call(
        "sequence_gather",
        "rows",
        {**SEQUENCES, "indices": id_rows([2, -1, 2, 0], [-1], [], [3], [])},
    ),
    Call("sequence_nest", "words", WORDS),
    Call("sequence_nest", "like", {**WORDS, "like": rows([3, 1, 2, 4, 0])}, constants=("like",)),
    Call("sequence_unnest", "rows", {"x": NESTED}),
    Call("sequence_expand", "rows", {"x": normal(5, 3), "y": SEQUENCES["x"]}, constants=("y",)),
    *(
        Call("sequence_pool", kind, SEQUENCES, {"pool_type": kind, "pad_value": -2.0})
        for kind in ("sum", "average", "sqrt", "max", "first", "last")
    ),
    Call("tree_conv", "paddle", PADDED, {"max_depth": 3}),
    Call("ragged_tree_conv", "paper", RAGGED, {"max_depth": 3, "coefficients": "paper"}),
    Call("ragged_tree_conv", "edges", BY_EDGES, {"parents": None}),
    Call("ragged_tree_conv", "narrowing", NARROWING, {"max_depth": 5}),
    Call("tree_coding", "forest", CODING),
    Call("tree_lstm", "child_sum", CHILD_SUM),
    Call("tree_lstm", "n_ary", N_ARY, {"branching": 3}),
    Call("tree_pool", "parts", TREES, {"pool_type": "three_way", "top_fraction": 0.2}),
    Call("tree_pool", "root", TREES, {"pool_type": "root", "pad_value": -2.0}),
    Call("tree_parent", "forest", TREES),
    Call("reshape", "rows", {"x": rows([2, 0, 1], 6)}, {"shape": [0, -1, 2]}),
    Call("reshape", "dense", {"x": rows([2, 0, 1], 6)}, {"shape": [-1, 2]}),
]
# A sample whose backward pass differs from another's only in its indices or constants.
REPEATS = {
    "spectral_norm": ("middle", "last", "axes", "tolerance"),
    "sequence_conv": ("strided", "valid", "padded", "same", "widening"),
    "sequence_conv_pool": ("tanh",),
    "sequence_conv_transpose": ("dilated", "padded", "state"),
    "sequence_up_sampling": ("cut",),
    "sequence_nest": ("words", "like"),
    "sequence_unnest": ("rows",),
    "sequence_pool": ("sum", "sqrt", "last"),
    "ragged_tree_conv": ("paper",),
    "tree_lstm": ("child_sum",),
    "tree_pool": ("root",),
    "reshape": ("dense",),
}
# One sample for each backward pass. The first also stands for the others on every further axis.
BACKWARDS = only(
    sorted(SAMPLES, key=lambda call: call.op != "sequence_conv"),
    lambda call: call.label not in REPEATS.get(call.op, ()),
)
# These give integers, and so have no gradient.
COUNTING = [Call("sequence_positions", "steps", SEQUENCES)]


def bad(sample, label, message, error=ValueError, **changes):
    """`sample` with some arguments or options changed."""
    sample = next(call for call in SAMPLES + COUNTING if str(call) == sample)
    is_array = {k: isinstance(v, np.ndarray | Rows) for k, v in changes.items()}
    arguments = {**sample.arguments, **{k: v for k, v in changes.items() if is_array[k]}}
    options = {**sample.options, **{k: v for k, v in changes.items() if not is_array[k]}}
    return Call(sample.op, label, arguments, options, message=message, error=error)


def _edges(*edges):
    """`EDGES` with these as tree 2."""
    return np.array([*EDGES[:2], [*edges, *[(0, 0)] * (5 - len(edges))]])


def _parents(*last):
    return id_rows([2, 2, -1, 2, 0, 4], [], last)


def _splits(*splits):
    return Rows(normal(12, 2), np.array(splits, "int64"))


SPECTRAL, SHUFFLE, CONV = "spectral_norm-first", "shuffle_channel-first", "sequence_conv-centred"
POOL, TREE, FOREST = "sequence_pool-max", "tree_conv-paddle", "ragged_tree_conv-paper"
WINDOWS, TOP, EXPAND = "sequence_window_pool-max", "sequence_top_k-three", "sequence_expand-rows"
CODES, PARTS, DOWN = "tree_coding-forest", "tree_pool-parts", "tree_parent-forest"
LSTM = "tree_lstm-n_ary"

# These show in the shapes, dtypes or options, and so raise while tracing.
STATE, GROW, PICK = "sequence_conv-state", "sequence_conv_transpose-cut", "sequence_gather-rows"
NEST, HALVES = "sequence_nest-words", "sequence_group_norm-halves"
BAD_ARGUMENTS = [
    bad(STATE, "not-causal", r"`initial_state` need `padding='causal'`.*'same'", padding="same"),
    bad(
        STATE,
        "state",
        r"`initial_state` must have shape.*4, 2\].*\(5, 2, 2\)",
        initial_state=normal(5, 2, 2),
    ),
    bad(
        GROW,
        "filter",
        r"`filter` must have shape \[size, filters, features",
        filter=normal(3, 2, 3),
    ),
    bad(STATE, "start", r"here `context_start=-4`.*=-3", padding=None, context_start=-3),
    bad("sequence_conv-valid", "negative", r"`padding` must be an integer from 0.*=-1", padding=-1),
    bad(GROW, "negative", r"`padding` must be an integer from 0.*=-1", padding=-1),
    bad(GROW, "more", r"below the stride or the dilation.*=3", padding=0, output_padding=3),
    bad(GROW, "more-same", r"`output_padding` needs an integer `padding`.*same", output_padding=1),
    bad(GROW, "not-causal", r"need `padding='causal'`.*'same'", return_state=True),
    bad("sequence_unnest-rows", "flat", r"`x` must have nested ragged rows", x=SEQUENCES["x"]),
    bad(GROW, "dense", r"`like` must be a `tf.RaggedTensor`", TypeError, like=normal(5, 3)),
    bad("sequence_up_sampling-cut", "size", r"`size` must be an integer from 1", size=0),
    bad("sequence_pad-uneven", "negative", r"`padding` must be an integer from 0", padding=(1, -1)),
    bad("sequence_pad-uneven", "three", r"`padding` must be an integer or a pair", padding=[1] * 3),
    bad(HALVES, "groups", r"`groups` must divide the channels.*3 for 4", groups=3),
    bad(HALVES, "gamma", r"`gamma` must have shape \[channels\], here \[4\]", gamma=normal(2)),
    bad(PICK, "floats", r"`indices` must hold signed integers", TypeError, indices=rows([1] * 5)),
    bad(NEST, "vectors", r"`ids` must have one integer for each step", ids=SEQUENCES["x"]),
    bad(SPECTRAL, "rank", r"`weight` must have rank 2.*\(3,\)", weight=normal(3)),
    bad(SPECTRAL, "empty", r"`weight`.*not be empty", weight=normal(3, 0)),
    bad(
        SPECTRAL,
        "dtype",
        r"`weight` must be float16.*int64",
        TypeError,
        weight=np.ones((3, 4), "int64"),
    ),
    bad(SPECTRAL, "u", r"`u` must have shape.*3.*\(4,\)", u=normal(4)),
    bad(SPECTRAL, "v", r"`v` must have shape.*4.*\(2, 2\)", v=normal(2, 2)),
    bad(SPECTRAL, "dim", r"`dim`.*-3 to 2.*dim=3", dim=3),
    bad(SPECTRAL, "iters", r"`power_iters`.*=-1", power_iters=-1),
    bad(SPECTRAL, "many", r"`power_iters`.*to 100000", power_iters=10**9),
    bad(SPECTRAL, "eps", r"`eps`.*0 or more.*-1", eps=-1.0),
    bad(SPECTRAL, "same-axis", r"`dim` must name distinct.*\(0, -3\)", dim=(0, -3)),
    bad(SPECTRAL, "groups", r"`groups` must divide.*groups=2", groups=2),
    bad(SPECTRAL, "tolerance", r"`tolerance` must be None, or.*=1", tolerance=1),
    bad(SPECTRAL, "limit", r"`max_norm`.*above 0", max_norm=0),
    bad(SPECTRAL, "adaptive", r"`power_iters`.*from 1.*=0", adaptive=True),
    bad("operator_norm-outer", "u", r"`u` must have the shape.*\(3, 2\).*\(6,\)", u=normal(6)),
    bad(
        "operator_norm-outer", "call", r"`operator` must be a function", TypeError, operator="conv"
    ),
    bad(CONV, "placed-twice", r"`context_start` must keep.*-1.*'valid'", padding="valid"),
    bad("sequence_conv-valid", "full", r"`padding` must be one of.*'full'", padding="full"),
    bad("sequence_conv_pool-tanh", "bias", r"`bias`.*here \[3\].*\(2,\)", bias=normal(2)),
    bad("sequence_conv_pool-tanh", "name", r"`activation`.*'relu'", TypeError, activation="relu"),
    bad("sequence_conv_pool-tanh", "pool", r"`pool_type` must be one of.*'min'", pool_type="min"),
    bad(FOREST, "both", r"`parents` must be None.*both", edge_set=EDGES),
    bad(SHUFFLE, "divide", r"`group` must divide.*group=4 for 6 channels", group=4),
    bad(SHUFFLE, "layout", r"check `data_format`.*5 channels, on axis 1", x=normal(2, 5, 5, 6)),
    bad(SHUFFLE, "zero", r"`group`.*at least 1.*group=0", group=0),
    bad(SHUFFLE, "float", r"`group` must be an integer.*2.0", TypeError, group=2.0),
    bad(SHUFFLE, "rank", r"`x` must have rank 2", x=normal(6)),
    bad(SHUFFLE, "format", r"`data_format` must be one of.*NHWC", data_format="NHWC"),
    bad(CONV, "dense", r"`x` must be a `tf.RaggedTensor`", TypeError, x=normal(2, 3, 2)),
    bad(CONV, "no-features", r"`x` must have shape.*ragged_rank=1", x=rows([2, 1])),
    bad(CONV, "two-features", r"`x` must have one axis", x=rows([2, 1], 3, 2)),
    bad(
        CONV,
        "ints",
        r"`x` must be float16.*int64",
        TypeError,
        x=Rows(np.ones((3, 2), "int64"), np.array([0, 3])),
    ),
    bad(CONV, "filter", r"`filter`.*\[6, any\].*\(5, 3\)", filter=normal(5, 3)),
    bad(
        CONV,
        "filter-dtype",
        r"`filter`.*float64.*float32",
        TypeError,
        filter=normal(6, 3, dtype="float32"),
    ),
    bad(CONV, "padding", r"`padding_data`.*\[2, 2\].*\(3, 2\)", padding_data=normal(3, 2)),
    bad(
        CONV,
        "no-padding",
        r"`padding_data` must be None",
        padding_data=normal(0, 2),
        filter=normal(2, 3),
        context_length=1,
        context_start=0,
    ),
    bad(CONV, "length", r"`context_length`.*1 to 4096.*=0", context_length=0),
    bad(CONV, "wide", r"`context_length`.*1 to 4096", context_length=10**9),
    bad(CONV, "start", r"`context_start`.*=-1000000000000", context_start=-(10**12)),
    bad(CONV, "stride", r"`context_stride`.*=0", context_stride=0),
    bad(CONV, "dilation", r"`dilation`.*=0", dilation=0),
    bad(CONV, "reach", r"`dilation`.*=1000000000", dilation=10**9),
    bad(CONV, "groups", r"`groups` must divide the features.*groups=3 for 2", groups=3),
    bad(
        CONV, "filters", r"`groups` must divide the filters.*2 for 3", groups=2, filter=normal(3, 3)
    ),
    bad(WINDOWS, "size", r"`pool_size`.*1 to 4096.*=0", pool_size=0),
    bad(WINDOWS, "strides", r"`strides`.*=0", strides=0),
    bad(WINDOWS, "padding", r"`padding` must be one of.*'causal'", padding="causal"),
    bad(WINDOWS, "type", r"`pool_type` must be one of.*'sum'", pool_type="sum"),
    bad(TOP, "k", r"`k`.*1 to 65536.*k=0", k=0),
    bad(TOP, "pad", r"`pad_value` must be a number", TypeError, pad_value=None),
    bad("sequence_softmax-steps", "ints", r"`x` must be float16", TypeError, x=id_rows([1])),
    bad(EXPAND, "scalar", r"`x` must have shape \[rows.*\(\)", x=np.array(1.0)),
    bad(EXPAND, "ragged", r"`x` must be a dense", TypeError, x=SEQUENCES["x"]),
    bad(EXPAND, "dense", r"`y` must be a `tf.RaggedTensor`", TypeError, y=normal(5, 2)),
    bad(
        "sequence_positions-steps", "dense", r"`x` must be a `tf.Ragged", TypeError, x=normal(2, 2)
    ),
    bad(POOL, "type", r"`pool_type` must be one of.*'median'", pool_type="median"),
    bad(POOL, "pad", r"`pad_value` must be a number", TypeError, pad_value="zero"),
    bad(POOL, "dense", r"`x` must be a `tf.RaggedTensor`", TypeError, x=normal(2, 3, 2)),
    bad(TREE, "nodes", r"`nodes_vector` must have shape.*\(6, 2\)", nodes_vector=normal(6, 2)),
    bad(TREE, "edges", r"`edge_set` must have shape.*\(3, 5, 1\)", edge_set=EDGES[:, :, :1]),
    bad(
        TREE,
        "float-ids",
        r"`edge_set` must hold signed integers.*float64",
        TypeError,
        edge_set=EDGES * 1.0,
    ),
    bad(
        TREE,
        "unsigned",
        r"`edge_set` must hold signed.*uint32",
        TypeError,
        edge_set=EDGES.astype("uint32"),
    ),
    bad(TREE, "filter", r"`filter`.*\[2, 3, any, any\].*\(3, 2, 2, 2\)", filter=normal(3, 2, 2, 2)),
    bad(TREE, "filter-rank", r"`filter`.*output_size, num_filters", filter=normal(2, 3, 2)),
    bad(TREE, "shallow", r"`max_depth`.*2 to 64.*=1", max_depth=1),
    bad(TREE, "deep", r"`max_depth`.*2 to 64", max_depth=10**9),
    bad(TREE, "coefficients", r"`coefficients` must be one of.*'mou'", coefficients="mou"),
    bad(
        FOREST,
        "dense",
        r"`parents` must be a `tf.RaggedTensor`",
        TypeError,
        parents=np.zeros((3, 6), "int32"),
    ),
    bad(
        FOREST, "nodes", r"`nodes` must have shape.*\(3, None, 1, 2\)", nodes=rows([6, 0, 3], 1, 2)
    ),
    bad(
        FOREST,
        "rank",
        r"`parents` must have shape",
        parents=Rows(PARENTS.values[:, None], PARENTS.splits),
    ),
    bad(
        FOREST,
        "float-ids",
        r"`parents` must hold signed.*dtype='int32'",
        TypeError,
        parents=id_rows([-1], dtype="float32"),
    ),
    bad(
        CODES,
        "filter",
        r"`filter` must have shape.*\[2, 2, 2\].*\(2, 3, 2\)",
        filter=normal(2, 3, 2),
    ),
    bad(LSTM, "kernel", r"`kernel` must have 4 \* units columns.*7\)", kernel=normal(2, 7)),
    bad(LSTM, "form", r"`recurrent_kernel`.*\[2, 8\].*\(6, 12\)", branching=None),
    bad(LSTM, "bias", r"`bias` must have shape.*\[8\].*\(2,\)", bias=normal(2)),
    bad(LSTM, "branching", r"`branching`.*=0", branching=0),
    bad(CODES, "bias", r"`bias` must have shape.*\[2\].*\(1,\)", bias=normal(1)),
    bad(CODES, "mix", r"`combination` must have shape.*\(2, 2\)", combination=normal(2, 2)),
    bad(CODES, "name", r"`activation` must be a function.*'relu'", TypeError, activation="relu"),
    bad(CODES, "narrow", r"`activation` must keep the 2 features", activation=lambda x: x[:, :1]),
    bad(PARTS, "type", r"`pool_type` must be one of.*'first'", pool_type="first"),
    bad(PARTS, "fraction", r"`top_fraction` must be from 0 to 1.*=60", top_fraction=60),
    bad(DOWN, "both", r"`parents` must be None.*both", edge_set=EDGES),
    bad("reshape-dense", "empty", r"`shape` must have at least one entry", shape=[]),
    bad("reshape-dense", "open", r"at most one -1.*\[-1, -1\]", shape=[-1, -1]),
    bad("reshape-dense", "negative", r"`shape\[0\]`.*at least -1", shape=[-2, 9]),
    bad("reshape-dense", "copy", r"A 0 in `shape` must have a dimension", shape=[3, 6, 0]),
    bad("reshape-dense", "step", r"`shape` must keep the number.*\[0, 4\]", shape=[0, 4]),
    bad("reshape-dense", "int", r"`shape` must be a list", TypeError, shape=18),
]

# With a malformed tree 2. Inside a caller's XLA function, these give NaN for that tree.
BAD_TREES = [
    bad(
        TREE,
        "from-0",
        r"`edge_set`, node ids start at 1.*tree\W+2",
        edge_set=_edges((0, 1), (0, 2)),
    ),
    bad(
        TREE,
        "range",
        r"`edge_set` must number.*tree\W+2.*from\W+1\W+to\W+4",
        edge_set=_edges((1, 4)),
    ),
    bad(TREE, "negative", r"`edge_set` must number.*tree\W+2", edge_set=_edges((-1, 2))),
    bad(TREE, "huge", r"`edge_set` must number.*tree\W+2", edge_set=_edges((1, 2**32 + 2))),
    bad(
        TREE,
        "swapped",
        r"\(parent, child\).*tree\W+2\W+has two parents for node\W+1",
        edge_set=_edges((2, 1), (3, 1)),
    ),
    bad(TREE, "cycle", r"`edge_set` must have no cycle.*tree\W+2", edge_set=_edges((2, 3), (3, 2))),
    bad(
        TREE,
        "too-many",
        r"`edge_set` must have one edge fewer.*tree\W+2\W+has\W+5\W+nodes and\W+5",
        nodes_vector=normal(3, 5, 2),
        edge_set=_edges(*((1, n) for n in range(2, 7))),
    ),
    bad(
        FOREST,
        "range",
        r"`parents` must hold -1.*tree\W+2\W+has the parent\W+3",
        parents=_parents(-1, 0, 3),
    ),
    bad(FOREST, "negative", r"`parents` must hold -1.*tree\W+2.*-2", parents=_parents(-2, 0, 0)),
    bad(FOREST, "cycle", r"`parents` must have no cycle.*tree\W+2", parents=_parents(1, 2, 0)),
    bad(FOREST, "own-parent", r"-1 for each root.*tree\W+2", parents=_parents(0, 0, 1)),
    bad(
        FOREST,
        "short",
        r"`parents`.*equal length.*tree\W+2\W+has\W+3\W+nodes and\W+2",
        parents=_parents(-1, 0),
    ),
    bad(FOREST, "long", r"`parents`.*equal length.*tree\W+2", parents=_parents(-1, 0, 0, 0)),
    *(
        bad(op, "cycle", r"`parents` must have no cycle.*tree\W+2", parents=_parents(1, 2, 0))
        for op in (CODES, PARTS, DOWN, LSTM)
    ),
]

# These may show only when the graph runs.
BAD_VALUES = [
    bad(
        STATE,
        "states",
        r"`initial_state` must have an entry.*4\W+for\W+5",
        initial_state=normal(4, 4, 2),
    ),
    bad(
        GROW,
        "lengths",
        r"`like` must have at most `3 \* n \+ 2`.*row\W+3\W+has\W+15\W+steps.*14",
        like=rows([7, 0, 3, 15, 0], 1),
    ),
    bad(STATE, "piece", r"multiple of the stride, 3.*row\W+2\W+has\W+1", context_stride=3),
    bad(
        "sequence_nest-like",
        "beyond",
        r"`ids` must be below.*row\W+3\W+has the id\W+3\W+and\W+3",
        like=rows([3, 1, 2, 3, 0]),
    ),
    bad(GROW, "rows", r"`like` must have as many rows as `x`", like=rows([7, 0, 3, 11], 1)),
    bad(
        PICK,
        "beyond",
        r"row\W+2\W+has the index\W+1\W+for its\W+1",
        indices=id_rows([], [], [1], [], []),
    ),
    bad(PICK, "below", r"row\W+0\W+has the index\W+2", indices=id_rows([-2], [], [], [], [])),
    bad(PICK, "huge", r"`indices` must count", indices=id_rows([2**32], [], [], [], [])),
    bad(
        NEST,
        "falls",
        r"never decrease.*row\W+3\W+has the id\W+0\W+after\W+1",
        ids=id_rows([2] * 3, [], [0], [1, -1, 0, 0], []),
    ),
    bad(
        NEST, "below", r"`ids` must be from 0.*row\W+2", ids=id_rows([0] * 3, [], [-2], [0] * 4, [])
    ),
    bad(
        NEST, "many", r"`ids` must make at most", ids=id_rows([2**24 - 1] * 3, [], [5], [0] * 4, [])
    ),
    *BAD_TREES,
    bad(
        TREE,
        "rows",
        r"`edge_set` must have a row for each tree.*2\W+rows for\W+3",
        edge_set=EDGES[:2],
    ),
    bad(
        FOREST,
        "rows",
        r"`parents` must have a row for each tree.*1\W+rows for\W+3",
        parents=id_rows([-1]),
    ),
    bad(
        FOREST,
        "splits",
        r"row splits of `parents`",
        parents=Rows(PARENTS.values, np.array([0, 7, 6, 9])),
    ),
    bad(CONV, "falling", r"row splits of `x`.*0 +8 +4 +12", x=_splits(0, 8, 4, 12)),
    bad(CONV, "late", r"row splits of `x` must start at 0", x=_splits(1, 12)),
    bad(CONV, "wrapping", r"row splits of `x`", x=_splits(0, 2**32 + 4, 12)),
    bad(POOL, "beyond", r"row splits of `x`.*for\W+12\W+values", x=_splits(0, 4, 13)),
    bad(POOL, "short", r"row splits of `x`", x=_splits(0, 4, 11)),
    bad(WINDOWS, "splits", r"row splits of `x`", x=_splits(0, 8, 4, 12)),
    bad(TOP, "splits", r"row splits of `x`", x=_splits(0, 4, 13)),
    bad("sequence_softmax-steps", "splits", r"row splits of `x`", x=_splits(1, 12)),
    bad("sequence_positions-steps", "splits", r"row splits of `x`", x=_splits(0, 4, 11)),
    bad(EXPAND, "count", r"`x` must have one entry for each row.*4\W+for\W+5", x=normal(4, 3)),
    bad(SPECTRAL, "late-u", r"`u` must have shape", u=normal(2)),
    bad("reshape-dense", "size", r"`shape` must keep the number.*\[-1, 4\]", shape=[-1, 4]),
    bad("reshape-dense", "exact", r"`shape` must keep the number.*\[4, 6\]", shape=[4, 6]),
]
