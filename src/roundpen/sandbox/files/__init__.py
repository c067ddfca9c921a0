"""Moving files. A `plans` function decides where each file lands, and `transfer` streams it between two `systems`."""
