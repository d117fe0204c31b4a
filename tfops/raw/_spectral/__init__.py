"""The ways to find a largest singular value, and the maps whose norm they take."""
