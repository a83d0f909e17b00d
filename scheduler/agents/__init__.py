"""The planner, worker and reviewer agents that the bot runs itself."""
