"""The Kubernetes backend: one pod for each sandbox."""
