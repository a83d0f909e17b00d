"""`crewboard worker`: a client of the bot that runs agents on a separate machine."""
