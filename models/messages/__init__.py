"""Outgoing messages, stored as rows until they are sent."""
