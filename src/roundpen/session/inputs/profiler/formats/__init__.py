"""One module for each kind of file. Its `tables` finds the tables in a source, reading about `budget` bytes."""
