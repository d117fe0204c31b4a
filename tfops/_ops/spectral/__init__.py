"""Spectral normalisation (Miyato et al. 2018), of a matrix or of any linear operator."""
