"""Helix: one context spread over several ranks."""
