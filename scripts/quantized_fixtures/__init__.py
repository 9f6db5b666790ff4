"""Makes the quantised checkpoints of the tests. It uses nothing of pyruntime."""
