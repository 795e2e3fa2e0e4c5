"""From a protocol to the stages now wanted, and from their results to match records."""
