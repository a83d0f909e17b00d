"""Verification rules and their outcomes. The scheduler's pipeline runs the checks."""
