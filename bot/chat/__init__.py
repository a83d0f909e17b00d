"""Chat commands: parsing, execution and replies. Telegram and the web chat share them."""
