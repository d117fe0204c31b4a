"""Every reliance on how Keras behaves beyond its documentation.

Each piece gives its reason, and `tests/_keras/test_quirks.py` fails if Keras stops behaving so.
"""
