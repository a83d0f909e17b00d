"""Transactions, through which `models` accesses the database without blocking the event loop."""

from crewboard.models.store.statement import Statement, as_unindexed_filter
from crewboard.models.store.store import Store
from crewboard.models.store.transaction import Transaction

__all__ = ["Statement", "Store", "Transaction", "as_unindexed_filter"]
