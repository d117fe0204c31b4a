"""The maths of each op, on arguments that are already checked."""
