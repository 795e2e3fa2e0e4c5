"""This package ranks a board's records. The rules are in docs/rules.md."""
