"""A server forges the gradients, to make the client send what it can decode."""
