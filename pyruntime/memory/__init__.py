"""Streams, device and pinned pools, buffers, and the DLPack and Torch bridges."""
