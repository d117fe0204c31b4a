"""The ops on trees, and the index work that they share."""
