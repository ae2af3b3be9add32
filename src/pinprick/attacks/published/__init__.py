"""Implementations of published black-box attacks, one module per paper."""
