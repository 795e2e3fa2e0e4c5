"""All that the arena knows of what earlier releases wrote.

Old records are converted as they are read, and are never rewritten.
"""
