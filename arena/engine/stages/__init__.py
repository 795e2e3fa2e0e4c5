"""The units of work in a tournament and the graph that links them."""
