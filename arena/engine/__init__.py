"""From a protocol to finished matches: its stages, the planner and the runners."""
