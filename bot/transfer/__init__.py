"""The CLI's side of `import`, `export`, `backup`, `restore` and `move`: reading and writing the files."""
