"""TensorFlow only: checks, row layout, masks, and the one way that a kernel is run."""
