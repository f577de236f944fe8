# A pool whose pods go back to it after their drain. Nothing cleans them in between.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shared
spec:
  replicas: 2
  selector:
    matchLabels: &idle
      pool.matrixorigin.io/pool-name: shared
      pool.matrixorigin.io/phase: Idle
  template:
    metadata:
      labels: *idle
      annotations:
        drover.dev/reuse: "true"
    spec:
      containers:
        - name: worker
          image: busybox:1.37
          command: [sh, -c, "trap exit TERM; sleep inf & wait"]
---
# One of those pods, with a label that a Service can select for as long as the claim holds it.
apiVersion: core.matrixorigin.io/v1alpha1
kind: CNClaim
metadata:
  name: alice
spec:
  selector: {}
  poolName: shared
  ownerName: alice
  additionalPodLabels:
    app: alice
