"""TensorFlow only: rows, gathers, sums and checks, and how an op or a kernel is run."""
