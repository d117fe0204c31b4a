"""Reading the trees of parsers, none of which is imported."""

import ast
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from tfops._core import checks
from tfops.trees._python import marked_children
from tfops.trees._structure import check_labels, check_no_cycle, indices, node_on_cycle
from tfops.trees._tree import Tree

_Node = TypeVar("_Node")
Label = Callable[[Any], str | bytes] | None


def from_root(
    root: _Node,
    children: Callable[[_Node], Iterable[_Node]],
    label: Callable[[_Node], str | bytes],
    max_nodes: int = 2**22,
) -> Tree:
    """Number the nodes of any object tree in preorder, without recursion.

    An object that appears in several places becomes a node in each.

    Args:
        root: The root object.
        children: Gives an object's children, in order.
        label: Gives an object's label. Bytes are read as UTF-8.
        max_nodes: More is an error, which stops a cyclic graph that makes fresh objects.

    Returns:
        A `Tree` with `[nodes]` labels, parents and sources.

    >>> nested = ["+", ["1"], ["*", ["2"], ["3"]]]
    >>> tfops.trees.from_root(nested, children=lambda x: x[1:], label=lambda x: x[0])
    Tree(labels=['+', '1', '*', '2', '3'], parents=[-1, 0, 0, 2, 2])
    """
    max_nodes = checks.integer("max_nodes", max_nodes, 1)
    labels, parents, sources = [label(root)], [-1], [root]
    path: list[tuple[int, _Node, Iterator[_Node]]] = [(0, root, iter(children(root)))]
    ancestors = {id(root)}
    while path:
        index, node, remaining = path[-1]
        for child in remaining:
            if id(child) in ancestors:
                raise ValueError(
                    "`children` must not lead back to an ancestor. "
                    f"Received: a cycle through the node labelled {label(child)!r}"
                )
            if len(labels) == max_nodes:
                raise ValueError(
                    f"A tree must have at most `max_nodes={max_nodes}` nodes; `children` may lead "
                    f"round a cycle. Received: more, the next of them at depth {len(path)}"
                )
            ancestors.add(id(child))
            path.append((len(labels), child, iter(children(child))))
            labels.append(label(child))
            parents.append(index)
            sources.append(child)
            break
        else:
            ancestors.remove(id(node))
            path.pop()
    return _read(labels, parents, sources)


def from_ast(node: ast.AST, label: Label = None, *, mark_fields: bool = True) -> Tree:
    """A Python syntax tree: `[nodes]` in preorder, labelled by their classes.

    Args:
        node: The root of the tree to read.
        label: Gives a node another label, such as its identifier.
        mark_fields: Whether to add a node wherever the children alone don't show the structure,
            such as `orelse` above the statements of an `else`. It is an `ast.AST` whose class is
            named after the field. False gives one node for each item of `ast.walk`.

    >>> import ast
    >>> tfops.trees.from_ast(ast.parse("-x", mode="eval").body)
    Tree(labels=['UnaryOp', 'USub', 'Name', 'Load'], parents=[-1, 0, 0, 2])
    >>> named = lambda node: getattr(node, "id", type(node).__name__)
    >>> tfops.trees.from_ast(ast.parse("x[:y]", mode="eval").body.slice, named).labels
    ['Slice', 'upper', 'y', 'Load']
    """
    if not isinstance(node, ast.AST):
        raise TypeError(
            f"`node` must be an `ast.AST`, as from `ast.parse`. Received: a {type(node).__name__}"
        )
    children = marked_children if mark_fields else ast.iter_child_nodes
    return from_root(node, children, _or(label, lambda x: type(x).__name__))


def from_tree_sitter(
    node: Any, label: Label = None, *, named_only: bool = False, allow_errors: bool = False
) -> Tree:
    """A tree-sitter node or tree: `[nodes]` in preorder, labelled by their types.

    Args:
        node: The root of the tree to read.
        label: Gives a node another label, such as `node.text`. Bytes are read as UTF-8.
        named_only: True leaves out operators, keywords and punctuation, so `a + b` and `a - b` give
            the same tree.
        allow_errors: Whether to read code with syntax errors. Unless `named_only` is true, a token
            that the parser found missing is then labelled `MISSING ;`, for example.

    >>> import tree_sitter, tree_sitter_c
    >>> parser = tree_sitter.Parser(tree_sitter.Language(tree_sitter_c.language()))
    >>> tfops.trees.from_tree_sitter(parser.parse(b"int x;").root_node).labels
    ['translation_unit', 'declaration', 'primitive_type', 'identifier', ';']
    >>> tfops.trees.from_tree_sitter(parser.parse(b"int x"), allow_errors=True).labels[2:]
    ['primitive_type', 'identifier', 'MISSING ;']
    """
    node = getattr(node, "root_node", node)
    if not hasattr(node, "named_children"):
        raise TypeError(
            f"`node` must be a tree-sitter node or tree. Received: a {type(node).__name__}"
        )
    if node.has_error and not allow_errors:
        raise ValueError(
            "`node` must be a parse with no syntax error; pass `allow_errors=True` to read it as "
            f"it is. Received: {_first_error(node)}"
        )
    if named_only:
        return from_root(node, lambda x: x.named_children, _or(label, lambda x: x.type))
    marked = _or(label, lambda x: f"MISSING {x.type}" if x.is_missing else x.type)
    return from_root(node, lambda x: x.children, marked)


def _first_error(node: Any) -> str:
    while not node.is_error and (faulty := [x for x in node.children if x.has_error]):
        node = faulty[0]
    row, column = node.start_point
    fault = f"a missing `{node.type}`" if node.is_missing else "an error"
    return f"{fault} at line {row + 1}, column {column + 1}"


def from_nltk(tree: Any, label: Label = None) -> Tree:
    """An `nltk.Tree`: `[nodes]` in preorder, with the words as leaves.

    A leaf that is a pair of a word and its tag is labelled `word/tag`. `label` takes a subtree or a
    leaf, and gives it another label. Use it when the tree's own labels are the answers to predict.

    >>> import nltk
    >>> tfops.trees.from_nltk(nltk.Tree.fromstring("(S (NP Dogs) (VP bark))"))
    Tree(labels=['S', 'NP', 'Dogs', 'VP', 'bark'], parents=[-1, 0, 1, 0, 3])
    >>> words_only = lambda x: "phrase" if isinstance(x, nltk.Tree) else str(x)
    >>> tfops.trees.from_nltk(nltk.Tree.fromstring("(4 (2 a) (4 joy))"), words_only).labels
    ['phrase', 'phrase', 'a', 'phrase', 'joy']
    """

    def is_tree(x: Any) -> bool:
        return isinstance(x, list) and hasattr(x, "label")

    def own_label(x: Any) -> str:
        if isinstance(x, tuple):
            return "/".join(map(str, x))
        return str(x.label() if is_tree(x) else x)

    if not is_tree(tree):
        raise TypeError(f"`tree` must be an `nltk.Tree`. Received: a {type(tree).__name__}")
    return from_root(tree, lambda x: x if is_tree(x) else (), _or(label, own_label))


def from_spacy(doc: Any, label: Label = None) -> Tree:
    """A parsed spaCy Doc or Span: `[tokens]` in their own order, labelled by text or by `label`.

    Each sentence is a tree of the forest. A token whose head lies outside a Span is a root.

    >>> from spacy.tokens import Doc
    >>> from spacy.vocab import Vocab
    >>> doc = Doc(Vocab(), ["Dogs", "bark"], heads=[1, 1], deps=["nsubj", "ROOT"])
    >>> tfops.trees.from_spacy(doc, lambda token: token.dep_)
    Tree(labels=['nsubj', 'ROOT'], parents=[1, -1])
    """
    if not (hasattr(doc, "noun_chunks_iterator") or hasattr(doc, "as_doc")):
        raise TypeError(f"`doc` must be a spaCy Doc or Span. Received: a {type(doc).__name__}")
    tokens = list(doc)
    if len(tokens) > 1 and all(x.head.i == x.i and not x.dep for x in tokens):
        raise ValueError(
            "`doc` must come from a pipeline with a parser. "
            f"Received: {len(tokens)} tokens with no heads"
        )
    place = {token.i: i for i, token in enumerate(tokens)}
    parents = [-1 if x.head.i == x.i else place.get(x.head.i, -1) for x in tokens]
    return _read(list(map(_or(label, lambda x: x.text), tokens)), parents, tokens)


def from_conllu(sentence: Any, label: Label = None) -> Tree:
    """A `conllu.TokenList`: `[words]` in their own order, labelled by form or by `label`.

    Multiword ranges and empty nodes are left out.

    >>> import conllu
    >>> lines = "1\\tDogs\\t2\\n2\\tbark\\t0"
    >>> tfops.trees.from_conllu(conllu.parse(lines, fields=["id", "form", "head"])[0])
    Tree(labels=['Dogs', 'bark'], parents=[1, -1])
    """
    if not (isinstance(sentence, list) and all(isinstance(x, dict) for x in sentence)):
        raise TypeError(
            "`sentence` must be a `conllu.TokenList`, one item of what `conllu.parse` gives. "
            f"Received: a {type(sentence).__name__}"
        )
    words = [x for x in sentence if not isinstance(x.get("id"), tuple)]
    place = {0: -1} | {word.get("id"): i for i, word in enumerate(words)}
    for i, word in enumerate(words):
        if word.get("head") is None or word["head"] not in place or place[word.get("id")] != i:
            raise ValueError(
                "Each word of `sentence` must have an id of its own, and as its head 0 or a "
                f"word's id. Received: id {word.get('id')!r} with the head {word.get('head')!r}"
            )
    labels = list(map(_or(label, lambda x: x["form"]), words))
    parents = [place[word["head"]] for word in words]
    check_no_cycle("sentence", parents, labels)
    return _read(labels, parents, words)


def from_heads(labels: Sequence[str], heads: Sequence[int]) -> Tree:
    """A dependency parse, with the words in their own order.

    Args:
        labels: `[words]` strings.
        heads: `[words]`: the HEAD column of CoNLL-U, which counts from 1 and gives 0 for the root.
            spaCy's heads can pass for those of another tree: use `from_spacy` for them.

    >>> tfops.trees.from_heads(["Dogs", "chase", "cats"], [2, 0, 2]).parents
    [1, -1, 1]
    """
    heads = indices("heads", heads, 0, len(labels))
    parents = [head - 1 for head in heads]
    labels = list(labels)
    if node_on_cycle(parents) is not None:
        hint = " If a root points at itself, as in spaCy's numbering, use `from_spacy`."
        check_no_cycle("heads", parents, labels, hint * _roots_point_at_themselves(heads))
    return Tree(labels, parents)


def _roots_point_at_themselves(heads: list[int]) -> bool:
    """Whether `heads` make a forest in which each root is its own head, counting from 0 or 1."""
    return any(
        node_on_cycle([-1 if head - first == i else head - first for i, head in enumerate(heads)])
        is None
        for first in (0, 1)
        if first <= min(heads) and max(heads) < len(heads) + first
    )


def _read(labels: list[Any], parents: list[int], sources: list[Any]) -> Tree:
    labels = [x.decode(errors="backslashreplace") if isinstance(x, bytes) else x for x in labels]
    check_labels("`label` must give a string for each node", labels)
    return Tree(labels, parents, sources=sources)


def _or(label: Label, default: Callable[[Any], str]) -> Callable[[Any], str | bytes]:
    if not (label is None or callable(label)):
        raise TypeError(f"`label` must be a function of a node. Received: label={label!r}")
    return default if label is None else label
