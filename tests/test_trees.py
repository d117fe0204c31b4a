import ast
import collections
import dataclasses
import inspect
import pickle
import tracemalloc
from xml.etree import ElementTree

import conllu
import nltk
import numpy as np
import pytest
import tensorflow as tf
import tree_sitter
import tree_sitter_c
from spacy.tokens import Doc
from spacy.vocab import Vocab

import tfops
from tfops import trees

pytestmark = pytest.mark.usefixtures("op_by_op")

# A parent after its child, and a second root.
FOREST = trees.Tree("abcdef", [2, 2, -1, 0, -1, 0])
DOC = Doc(
    Vocab(), ["Dogs", "chase", "cats", "Run", "now"], heads=[1, 1, 1, 3, 3], deps=list("aRbRc")
)
CONLLU = """1-2\tDon't\t_
1\tDo\t3
2\tn't\t3
3\tgo\t0
3.1\tgo\t_
4\thome\t3
"""


def sentence(text=CONLLU):
    return conllu.parse(text, fields=["id", "form", "head"])[0]


def having(**features):
    return trees.Tree("ab", [-1, 0], features)


def test_from_ast_numbers_reused_objects_apart():
    module = ast.parse(inspect.getsource(collections))
    tree, nodes = trees.from_ast(module, mark_fields=False), list(ast.walk(module))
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
    tree = trees.from_tree_sitter(parsed.root_node, named_only=True)
    assert tree.labels[-4:] == [
        "return_statement",
        "binary_expression",
        "identifier",
        "number_literal",
    ]
    assert tree.parents == [-1, 0, 1, 1, 3, 3, 5, 6, 6, 1, 9, 10, 11, 11]
    assert trees.from_tree_sitter(parsed, named_only=True) == tree
    assert tree.sources[-2].text == b"x"
    assert trees.from_tree_sitter(parsed, lambda x: x.text.decode()).labels[-4:-2] == ["+", "1"]


def read_c(source, *args, **options):
    parser = tree_sitter.Parser(tree_sitter.Language(tree_sitter_c.language()))
    return trees.from_tree_sitter(parser.parse(source), *args, **options)


def test_c_that_differs_in_an_operator_gives_another_tree():
    one, other = b"int x = a + b;", b"int x = a - b;"
    assert read_c(one) != read_c(other)
    assert read_c(one, named_only=True) == read_c(other, named_only=True)


@pytest.mark.parametrize(
    ("source", "fault"),
    [
        (b"int x = ;", "a missing `identifier` at line 1, column 8"),
        (b"int y;\nint x = 1", "a missing `;` at line 2, column 10"),
        (b"int x; @", "an error at line 1, column 8"),
    ],
)
def test_a_syntax_error_is_refused_unless_allowed(source, fault):
    with pytest.raises(ValueError, match=f"`allow_errors=True`.*Received: {fault}"):
        read_c(source)
    labels = read_c(source, allow_errors=True).labels
    assert any(x.startswith(("MISSING", "ERROR")) for x in labels)


PROGRAMS = [
    *("match a:\n case b(c, d=e): f", "match a:\n case b(c, e): f"),
    *("if a:\n b\n c", "if a:\n b\nelse:\n c", "while a:\n b\n c", "while a:\n b\nelse:\n c"),
    *("for a in b:\n c\n d", "for a in b:\n c\nelse:\n d", "try:\n a\n b\nfinally:\n c"),
    *("try:\n a\nfinally:\n b\n c", "try:\n a\nexcept E:\n b\nelse:\n c"),
    *("try:\n a\nexcept E:\n b\nfinally:\n c", "try:\n a\nexcept E as e:\n b\nfinally:\n c"),
    *("a[b:]", "a[:b]", "a[::b]", "a[b:c]", "a[b::c]", "a[:b:c]", "f(a=b)", "f(**b)"),
    *("{a: b}", "{**a, **b}", "{**a, b: c}", "{a: b, **c}", "lambda a: b", "lambda *a: b"),
    *("lambda **a: b", "lambda *, a: b", "lambda a, /: b", "lambda a, *, b=c: d"),
    *("lambda a=c, *, b: d", "lambda *, a=c, b: d", "lambda *, a, b=c: d", "@a\ndef f(): b"),
    *("def f() -> a: b", "[a for b in c]", "[a async for b in c]", "f'{a}'", "f'{a!r}'"),
    *("import a", "import a as b", "from a import b", "from .a import b", "from . import b"),
    *("from a import *", "global a", "global a, b", "match a:\n case _: b"),
    *("match a:\n case c: b", "match a:\n case {}: b", "match a:\n case {**c}: b"),
]


def test_python_that_differs_in_structure_gives_another_tree():
    found = collections.defaultdict(list)
    for source in PROGRAMS:
        found[repr(trees.from_ast(ast.parse(source)))].append(source)
    assert [sources for sources in found.values() if len(sources) > 1] == []


def test_marks_leave_the_other_labels_as_they_are():
    module = ast.parse(inspect.getsource(collections))
    marked, plain = (trees.from_ast(module, mark_fields=x).labels for x in (True, False))
    assert [x for x in marked if hasattr(ast, x)] == plain != marked


def test_an_undecodable_byte_is_named():
    text = b"caf\xe9".decode(errors="surrogateescape")
    with pytest.raises(ValueError, match=r"A label must be valid Unicode.*udce9' in tree 1"):
        trees.batch([FOREST, trees.Tree([text], [-1])])
    with pytest.raises(ValueError, match=r"feature 'word' must be valid Unicode.*in tree 0"):
        trees.batch([having(word=["a", text])], ["word"])


def test_a_label_may_be_a_nodes_text():
    tree = read_c("int é = 1 + 2;".encode(), lambda x: x.text)
    assert tree.labels[4:] == ["é", "=", "1 + 2", "1", "+", "2", ";"]
    assert tree.parents[4:] == [3, 3, 3, 6, 6, 6, 1]
    assert read_c(b"// \xe9", lambda x: x.text).labels[-1] == "// \\xe9"  # Latin-1 loses nothing


def test_from_nltk_can_keep_the_answers_out_of_the_labels():
    parse = nltk.Tree.fromstring("(3 (2 not) (1 bad))")
    tree = trees.from_nltk(parse, lambda x: x if isinstance(x, str) else "phrase")
    assert tree == trees.Tree(["phrase", "phrase", "not", "phrase", "bad"], [-1, 0, 1, 0, 3])
    assert tree.sources[0].label() == "3"


def test_sources_lead_back_to_lines_and_are_no_part_of_the_value():
    tree = trees.from_ast(ast.parse("a\nb"), lambda x: getattr(x, "id", "-"))
    assert tree.sources[tree.labels.index("b")].lineno == 2
    bare = trees.Tree(tree.labels, tree.parents)
    assert (tree, repr(tree)) == (bare, repr(bare))
    tree = trees.from_spacy(DOC)  # whose tokens refuse to be pickled
    tree = dataclasses.replace(tree, features={"vector": np.eye(5)})
    copy = pickle.loads(pickle.dumps(tree))
    assert (copy, copy.sources, tree.sources[2]) == (tree, None, DOC[2])
    assert copy != dataclasses.replace(tree, features={"vector": -np.eye(5)})


def test_from_nltk():
    parse = nltk.Tree.fromstring("(S (NP (D the) (N dog)) (VP barks) (X))")
    tree = trees.from_nltk(parse)
    assert tree.labels == ["S", "NP", "D", "the", "N", "dog", "VP", "barks", "X"]
    assert tree.parents == [-1, 0, 1, 2, 1, 4, 0, 6, 0]
    assert tree.sources[4] is parse[0, 1]
    assert trees.from_nltk(nltk.ParentedTree.convert(parse)) == tree
    assert trees.from_nltk(nltk.Tree(3, [("dog", "NN")])).labels == ["3", "dog/NN"]


def test_from_spacy():
    assert trees.from_spacy(DOC) == trees.Tree([x.text for x in DOC], [1, -1, 1, -1, 3])
    assert trees.from_spacy(DOC[2:], lambda x: x.dep_) == trees.Tree("bRc", [-1, -1, 1])
    assert len(trees.from_spacy(DOC[:0])) == 0


def test_from_conllu():
    tree = trees.from_conllu(sentence())
    assert tree == trees.Tree(["Do", "n't", "go", "home"], [2, 2, -1, 2])
    assert [x["id"] for x in tree.sources] == [1, 2, 3, 4]
    filtered = sentence().filter(form=lambda x: x != "Do")
    assert trees.from_conllu(filtered, lambda x: str(x["id"])) == trees.Tree("234", [1, -1, 1])


def test_max_nodes_counts_exactly():
    assert len(trees.from_root(0, lambda n: [n + 1] if n < 2 else [], str, max_nodes=3)) == 3


def test_depths_and_leaf_counts():
    assert (FOREST.depths, FOREST.leaf_counts) == ([1, 1, 0, 2, 0, 2], [2, 1, 3, 1, 1, 1])


def test_batch_of_features():
    first = having(size=[1, 2], vector=np.eye(2, dtype="float16"), word=["x", "é"])
    empty = trees.Tree([], [], {"size": [], "vector": [], "word": []})
    _, parents, *found = trees.batch([first, empty, first], ["word", "vector", "size"])
    assert [x.dtype for x in found] == [tf.string, tf.float16, tf.int32]
    assert [x.row_splits is parents.row_splits for x in found] == [True] * 3
    assert found[0][2].numpy().tolist() == [b"x", "é".encode()]
    assert found[1].to_list() == [[[1, 0], [0, 1]], [], [[1, 0], [0, 1]]]
    assert trees.batch([having(x=[1, 2]), having(x=[0.5, 1])], ["x"])[2].to_list() == [
        [1, 2],
        [0.5, 1],
    ]


def drawn(tree, scores=None):
    """The labels and the boxes."""
    svg = ElementTree.fromstring(tree.draw(scores)._repr_svg_())
    return [x.text for x in svg.findall("{*}text")], svg.findall("{*}rect")


def test_the_views():
    assert FOREST.pretty() == "c\n  a\n    d\n    f\n  b\ne"
    labels, boxes = drawn(FOREST, tf.constant([4.0, 0, -2, 0, 0, 0]))
    assert labels == list("cadfbe")
    assert len({(x.get("x"), x.get("y")) for x in boxes}) == 6
    assert boxes[0].get("fill") != boxes[1].get("fill")
    opacities = [float(x.get("fill-opacity")) for x in boxes]
    np.testing.assert_allclose(opacities, [0.425, 0.85, 0, 0, 0, 0], atol=0.01)
    assert (trees.Tree([], []).pretty(), drawn(trees.Tree([], []))) == ("", ([], []))


def test_the_views_escape_labels():
    tree = trees.Tree(["<script>&", "a\nb\x00\ud800é"], [-1, 0])
    assert drawn(tree)[0] == tree.pretty().split() == ["<script>&", r"a\nb\x00\ud800é"]


def test_a_chain_100_000_deep():
    tree = trees.from_root(0, lambda n: [n + 1] if n < 99_999 else [], str)
    assert tree.parents == list(range(-1, 99_999))
    assert (tree.depths[-1], tree.leaf_counts[0]) == (99_999, 1)
    assert tree.pretty().splitlines()[1000:] == ["... and 99,000 more nodes"]
    assert drawn(tree)[0][300:] == ["... and 99,700 more nodes"]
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
        (lambda: trees.Tree("abc", [-1, 2, 1]), r"`parents` must have no cycle.*'b', at index 1"),
        (lambda: trees.from_heads("ab", [-1, 0]), r"`heads` must hold integers from 1 to 2, or 0"),
        (lambda: trees.from_heads("ab", ["2", "0"]), r"`heads` must hold integers.*'2'"),
        (lambda: trees.from_root(0, lambda n: [(n + 1) % 3], str), r"`children`.*cycle"),
        (lambda: trees.from_root([], lambda _: [[]], str, max_nodes=9), r"`max_nodes=9`.*cycle"),
        (lambda: trees.from_root(0, range, str, max_nodes=0), r"`max_nodes`.*=0"),
        (lambda: trees.from_heads("abc", [1, 1, 1]), r"spaCy's numbering.*`from_spacy`"),
        (lambda: trees.from_heads("abc", [2, 2, 2]), r"spaCy's numbering"),
        (lambda: trees.from_heads("ab", [2, 1]), r"^`heads` must have no cycle. Received"),
        (lambda: trees.from_heads("abcde", [2, 0, 4, 3, 2]), r"cycle. Received.*'c', at index 2"),
        (lambda: trees.from_conllu(sentence("1\ta\t2\n2\tb\t1")), r"`sentence` must have no cyc"),
        (lambda: trees.from_ast(ast.parse("x"), id), r"`label` must give a string.*at index 0"),
        (lambda: having(x=["a", 1]), r"numbers or strings.*node 1 differs"),
        (lambda: trees.from_ast(ast.parse(""), "id"), r"`label` must be a function.*'id'"),
        (lambda: trees.from_nltk("(S x)"), r"`tree` must be an `nltk.Tree`.*str"),
        (lambda: trees.from_spacy(DOC[0]), r"`doc` must be a spaCy Doc or Span.*Token"),
        (lambda: trees.from_spacy(Doc(Vocab(), ["a", "b"])), r"with a parser.*2 tokens"),
        (lambda: trees.from_conllu([sentence()]), r"`sentence` must be a `conllu.TokenList`"),
        (lambda: trees.from_conllu(sentence("1\ta\t_")), r"id 1 with the head None"),
        (lambda: trees.from_conllu(sentence("1\ta\t5")), r"id 1 with the head 5"),
        (lambda: having(x=[1]), r"`features\['x'\]` must have an entry.*1 for 2"),
        (lambda: having(x=[[1], [2, 3]]), r"same shape for each node.*\[2, 3\]"),
        (lambda: having(x=[1, "a"]), r"numbers or strings"),
        (lambda: having(x=[None, 1]), r"numbers or strings"),
        (lambda: trees.Tree("a", [-1], [1]), r"`features` must map names.*list"),
        (lambda: trees.Tree("a", [-1], sources=[]), r"`sources` must have an entry"),
        (lambda: trees.batch([having(x=[1, 2]), FOREST], ["x"]), r"'x', and tree 1 has \[\]"),
        (lambda: trees.batch([having(x=[1, 2]), having(x=np.eye(2))], ["x"]), r"\(2,\) in tree 1"),
        (lambda: trees.batch([], "x"), r"`features` must be a list"),
        (lambda: FOREST.draw([1]), r"`scores`.*6 nodes.*\(1,\)"),
        (lambda: FOREST.draw([np.nan] * 6), r"`scores` must be finite.*nan at index 0"),
        (lambda: trees.from_ast("x = 1"), r"`node` must be an `ast.AST`.*str"),
        (lambda: trees.from_tree_sitter(b"int x;"), r"`node` must be a tree-sitter.*bytes"),
        (lambda: trees.batch([ast.parse("x")]), r"`trees` must hold `Tree`s.*Module"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("make", [list, np.array])
def test_hashes_of_64_bits_stay_exact(make):
    """As spaCy's ids are. NumPy joins them with smaller integers as floats."""
    hashes = [[2**63 + 1, 92], [3, 2**53 + 1]]
    found = trees.batch([having(x=hashes[0]), having(x=make(hashes[1]))], ["x"])[2]
    assert found.dtype == tf.uint64
    assert found.to_list() == hashes
    with pytest.raises(ValueError, match=r"'x'.*must fit one type of 64 bits.*-1 to 9223"):
        trees.batch([having(x=hashes[0]), having(x=make([-1, 0]))], ["x"])


def test_several_roots_are_a_forest_and_no_cause_for_a_warning():
    assert trees.from_heads(["Eat", "it", "!"], [0, 1, 0]).parents == [-1, 0, -1]


def test_text_takes_its_own_size_and_keeps_every_byte():
    text = [b"x" * 20_000, b"a\0\0", *[b"b"] * 998]
    tracemalloc.start()
    tree, other = (trees.Tree("n" * 1000, [-1] * 1000, {"text": text}) for _ in range(2))
    found = trees.batch([tree, other], ["text"])[2]
    assert tree == other
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e6  # as NumPy's strings, the feature alone is 20 MB
    assert tree.features["text"] == text
    assert found.to_list() == [text, text]
    assert having(x=["a", "b"]) != having(x=["a", "b\0"])


def test_a_batch_names_the_tree_whose_feature_has_changed():
    tree = having(x=[1, 2])
    tree.features["x"].append(3)
    with pytest.raises(ValueError, match="3 for 2 labels, in tree 1"):
        trees.batch([having(x=[1, 2]), tree], ["x"])


def test_pretty_shows_a_value_at_each_node():
    tree = trees.Tree(["b", "a"], [1, -1])
    assert tree.pretty(tf.constant([0.12345, 2.0])) == "a: 2\n  b: 0.123"
    assert tree.pretty(tf.constant(["x\n", "y"])) == "a: y\n  b: x\\n"
    with pytest.raises(ValueError, match=r"`notes` must have one entry for each of the 2 nodes"):
        tree.pretty([1])


def test_a_dataset_of_trees_equals_their_batch():
    given = [trees.Tree(["a"] * n, range(-1, n - 1), {"size": [[n, 0.5]] * n}) for n in (3, 1, 2)]
    dataset = trees.to_dataset(lambda: ((x, len(x)) for x in given), ["size"])
    for _ in range(2):
        [(found, targets)] = tfops.batch_by_steps(dataset.take(2), 4)
        assert [x.to_list() for x in found] == [
            x.to_list() for x in trees.batch(given[:2], ["size"])
        ]
        assert targets.numpy().tolist() == [3, 1]
    with pytest.raises(tf.errors.InvalidArgumentError, match="float32 after int32"):
        list(trees.to_dataset(lambda: zip(given, [1, 0.5, 2], strict=True)))
    once = iter(given)
    for read, message in [(given, "be a function"), (lambda: once, "afresh"), (list, "one tree")]:
        with pytest.raises((TypeError, ValueError), match=f"`read` must .*{message}"):
            trees.to_dataset(read)
