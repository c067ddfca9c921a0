"""Ways to start the guest and reach it."""
