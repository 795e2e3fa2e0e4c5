"""The user's model, and the cuts at which it sends."""
