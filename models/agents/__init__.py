"""Domain rules for the agents that the bot runs. `scheduler.agents` starts them and parses their output."""
