# A pool of warm pods. A pod that is bound leaves the Deployment, which makes another.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: warm
spec:
  replicas: 2
  selector:
    matchLabels: &idle
      pool.matrixorigin.io/pool-name: warm
      pool.matrixorigin.io/phase: Idle
  template:
    metadata:
      labels: *idle
    spec:
      containers:
        - name: worker
          image: busybox:1.36
          command: [sh, -c, "trap exit TERM; sleep inf & wait"]
---
# Three of those pods for one tenant. A new image on the Deployment replaces them, one at a time:
#   kubectl set image deployment/warm worker=busybox:1.37
apiVersion: core.matrixorigin.io/v1alpha1
kind: CNClaimSet
metadata:
  name: tenant
spec:
  replicas: 3
  template:
    spec:
      selector:
        matchLabels:
          pool.matrixorigin.io/pool-name: warm
---
# A node drain evicts one of the tenant's pods at a time, and waits for each replacement.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tenant
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      matrixorigin.io/claimset: tenant
      pool.matrixorigin.io/phase: Bound
