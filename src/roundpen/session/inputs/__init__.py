"""What the model is shown of the input files before its first turn."""
