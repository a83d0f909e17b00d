"""State of the bot itself: events, system values, pass runs, hosts and leadership."""
