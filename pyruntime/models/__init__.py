"""Checkpoints, their configuration, the model families and the one forward pass."""
