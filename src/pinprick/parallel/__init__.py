"""The same run on many cores or machines: one coordinator, and workers in other processes."""
