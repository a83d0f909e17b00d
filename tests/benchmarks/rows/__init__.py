"""Each module here is the `make bench` row of the same name. It defines three names.

ORDER                   its sort key in the table
PEERS                   the peers that `make bench-peers` installs for it
run_benchmark(context)  yields figures built by `report`, and any `report.Table` of its own
"""
