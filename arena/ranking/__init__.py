"""From the records of a board to its ranks. The rules are in docs/rules.md."""
