"""Pure functions that plan trials, estimate label noise and select the winner."""
