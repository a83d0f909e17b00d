"""The shim: a small process, independent of the bot, that is the parent of every job.

The shim caps and timestamps job output, enforces timeouts and records exit statuses, whether or not the bot is
running. One shim serves all jobs of a bot, so a job costs no interpreter startup. It exits after its bot and its
last job have ended. It imports only the standard library.
"""
