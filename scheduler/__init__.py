"""Background processing. This package does not depend on Telegram or on HTTP routes."""
