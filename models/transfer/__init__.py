"""The store's side of `import`, `export`, `backup` and `restore`."""
