# A namespace for Roundpen's sandboxes, and the least rights that Roundpen needs in it.
# Bind the Role to your own user too, or run Roundpen in a pod as this service account.
apiVersion: v1
kind: Namespace
metadata:
  name: roundpen
  labels:
    pod-security.kubernetes.io/enforce: restricted  # Harbor tasks and root_guest need "baseline"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: roundpen, namespace: roundpen}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, watch, delete]
  - apiGroups: [""]  # the channel to the sandbox; a WebSocket is a get, and later versions also ask for create
    resources: [pods/exec]
    verbs: [get, create]
  - apiGroups: [""]  # why a node cannot set a pod up
    resources: [events]
    verbs: [list]
  - apiGroups: [batch]  # the pod's owner, whose deadline removes the pod if Roundpen is killed
    resources: [jobs]
    verbs: [create, patch, delete]
  - apiGroups: [networking.k8s.io]  # not needed for network="open"
    resources: [networkpolicies]
    verbs: [create, list]
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: roundpen, namespace: roundpen}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: roundpen, namespace: roundpen}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: roundpen}
subjects: [{kind: ServiceAccount, name: roundpen, namespace: roundpen}]
