"""One reader per input format. Each returns an `ImageSource`."""
