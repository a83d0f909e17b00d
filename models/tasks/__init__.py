"""Stories and slices, with one module per lifecycle stage."""
