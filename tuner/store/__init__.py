"""Study storage. No other package accesses the database."""
