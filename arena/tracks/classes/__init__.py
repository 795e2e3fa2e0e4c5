"""A holder or user of the model finds out what a private class looks like."""
