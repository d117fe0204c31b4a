"""What SpectralNorm knows about the layers that it wraps."""
