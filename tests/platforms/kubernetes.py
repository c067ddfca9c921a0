"""Sandboxes are made as the service account of deploy/kubernetes.yaml, in its restricted namespace."""

from roundpen import KubernetesCodeExecToolProvider


def provider(**settings):
    return KubernetesCodeExecToolProvider(**{"image": "roundpen-minimal", "memory_mb": 1024, **settings})
