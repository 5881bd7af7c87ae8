"""The network of the `dtoid` method, and its training."""
