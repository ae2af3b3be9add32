"""Sending queries: counting, retries, batching, the journal and parsing replies."""
