"""Jinja templates and static files. The terminal uses `chat/` unless `terminal/` has the same template name."""
