"""The built-in scores of reconstructions, one file each."""
