"""The Telegram interface: polling, update handling and message delivery."""
