"""The RawModule loader, and one thin launcher for each file of cuda_src/."""
