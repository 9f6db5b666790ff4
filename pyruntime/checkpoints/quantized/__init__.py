"""Quantised weights: from their file formats to the layouts of kernels/packed.py."""
