"""Runs on disk: the source of every number."""
