"""The three suppliers of the forward pass's operations."""
