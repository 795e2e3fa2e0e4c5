"""The reference boards: committed records, their ranking, and the site."""
