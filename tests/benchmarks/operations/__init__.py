"""Components of the `operations` row: one case per operation, interface clients and board setups."""
