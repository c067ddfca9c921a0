"""Going on with a recorded session. `recorder` leads, `state` restores the conversation and `sandbox` the files."""
