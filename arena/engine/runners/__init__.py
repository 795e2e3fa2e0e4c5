"""Ways to work through a stage graph."""
