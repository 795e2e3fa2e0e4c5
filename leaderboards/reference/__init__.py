"""This package reads, ranks and extends the reference boards, and builds their site."""
