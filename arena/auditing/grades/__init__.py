"""From an audit's matches to its grades, its gate and its report."""
