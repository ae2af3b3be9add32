"""White-box attacks on batches of images. Only `search` can be imported without PyTorch."""
