"""Queues: their ordering, runs and notifications."""
