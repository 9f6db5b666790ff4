"""The NumPy twin of each kernel launcher: the test oracle, and the `cpu` back end."""
