"""All that the arena knows of what earlier releases wrote."""
