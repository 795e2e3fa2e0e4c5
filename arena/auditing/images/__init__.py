"""The images of an audit: who holds which, and what the model sees of them."""
