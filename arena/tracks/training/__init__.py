"""A server attacks the private images from what it received while they trained."""
