"""`crewboard demo`: one night on a real board. Only the agents and the clock are scripted."""
