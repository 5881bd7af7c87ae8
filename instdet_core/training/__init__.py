"""Training of the shipped networks, and of `cola` on a library."""
