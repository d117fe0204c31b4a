"""Turning syntax trees, dependency parses and other object trees into a model's input."""

from tfops.trees._batch import batch
from tfops.trees._dataset import to_dataset
from tfops.trees._readers import (
    from_ast,
    from_conllu,
    from_heads,
    from_nltk,
    from_root,
    from_spacy,
    from_tree_sitter,
)
from tfops.trees._tree import Tree

__all__ = [
    "Tree",
    "batch",
    "from_ast",
    "from_conllu",
    "from_heads",
    "from_nltk",
    "from_root",
    "from_spacy",
    "from_tree_sitter",
    "to_dataset",
]
