"""`roundpen chat`. `conversation` does what each line asks, `terminal` reads the lines, and `view` shows it all."""
