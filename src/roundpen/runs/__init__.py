"""The run bundle: writing one as a run goes, and reading one back."""
