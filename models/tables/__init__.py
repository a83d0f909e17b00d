"""The tables, one module per subject. A change here needs a migration in `models/migrations/versions`."""
