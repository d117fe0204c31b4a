import ast
import collections
import inspect
from xml.etree import ElementTree

import numpy as np
import pytest
import tensorflow as tf
import tree_sitter
import tree_sitter_c

import tfops
from tfops import trees


def test_from_ast_numbers_reused_objects_apart():
    module = ast.parse(inspect.getsource(collections))
    tree, nodes = trees.from_ast(module), list(ast.walk(module))
    assert len(tree) == len(nodes) > len(set(map(id, nodes)))
    found = [(tree.labels[p], x) for x, p in zip(tree.labels, tree.parents, strict=True) if p >= 0]
    expected = [
        (type(x).__name__, type(y).__name__) for x in nodes for y in ast.iter_child_nodes(x)
    ]
    assert collections.Counter(found) == collections.Counter(expected)


def test_from_root_is_in_preorder():
    root = ElementTree.fromstring("<a><b><c/><d/></b><e/></a>")
    assert trees.from_root(root, list, lambda x: x.tag) == trees.Tree("abcde", [-1, 0, 1, 1, 0])


def test_from_tree_sitter():
    parser = tree_sitter.Parser(tree_sitter.Language(tree_sitter_c.language()))
    parsed = parser.parse(b"int f(int x) { return x + 1; }")
    tree = trees.from_tree_sitter(parsed.root_node)
    assert tree.labels[-4:] == [
        "return_statement",
        "binary_expression",
        "identifier",
        "number_literal",
    ]
    assert tree.parents == [-1, 0, 1, 1, 3, 3, 5, 6, 6, 1, 9, 10, 11, 11]
    assert trees.from_tree_sitter(parsed) == tree


def test_a_chain_100_000_deep():
    tree = trees.from_root(0, lambda n: [n + 1] if n < 99_999 else [], str)
    assert tree.parents == list(range(-1, 99_999))
    _, parents = trees.batch([tree])
    nodes = parents.with_values(tf.ones([len(tree), 1]))
    result = tfops.raw.ragged_tree_conv(nodes, parents, tf.ones([1, 3]))
    np.testing.assert_array_equal(result.values, [2.125] * 99_999 + [1])


def test_from_heads_and_batch():
    labels, parents = trees.batch(
        [trees.from_heads(["é", "b"], np.array([2, 0])), trees.Tree([], [])]
    )
    assert labels.to_list() == [["é".encode(), b"b"], []]
    assert (parents.to_list(), parents.dtype) == ([[1, -1], []], tf.int32)
    assert [x.shape for x in trees.batch([])] == [(0, None)] * 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: trees.Tree(["a"], [-1, 0]), r"`parents` must have an entry.*2 for 1 labels"),
        (
            lambda: trees.Tree(["a", "b"], [-1, 2]),
            r"`parents` must hold integers from 0 to 1.*2 at index 1",
        ),
        (lambda: trees.Tree([1], [-1]), r"`labels` must be strings.*1 at index 0"),
        (lambda: trees.Tree("abc", [-1, 2, 1]), r"no cycle.*index 1"),
        (lambda: trees.from_heads("ab", [-1, 0]), r"`heads` must hold integers from 1 to 2, or 0"),
        (lambda: trees.from_heads("ab", ["2", "0"]), r"`heads` must hold integers.*'2'"),
        (lambda: trees.from_root(0, lambda n: [(n + 1) % 3], str), r"`children`.*cycle"),
        (lambda: trees.from_ast("x = 1"), r"`node` must be an `ast.AST`.*str"),
        (lambda: trees.from_tree_sitter(b"int x;"), r"`node` must be a tree-sitter.*bytes"),
        (lambda: trees.batch([ast.parse("x")]), r"`trees` must hold `Tree`s.*Module"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
