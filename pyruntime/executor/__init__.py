"""Requests, the scheduler, KV pages, adapters and the step loop."""
