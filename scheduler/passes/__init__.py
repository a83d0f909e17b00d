"""Scheduled passes. Each is a function that runs once and returns counts."""
