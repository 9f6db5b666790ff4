"""The public attention operations, on arrays of the caller's own."""
