"""Tree-based convolution (Mou et al. 2016)."""
