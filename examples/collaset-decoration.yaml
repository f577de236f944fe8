# For the pods of collaset.yaml: a sidecar, and a rule that takes one out of service at a time.
apiVersion: apps.kusionstack.io/v1alpha1
kind: PodTransitionRule
metadata:
  name: one-at-a-time
spec:
  selector:
    matchLabels: {app: web}
  rules:
    - name: serving
      availablePolicy: {maxUnavailableValue: 1}
---
apiVersion: apps.kusionstack.io/v1alpha1
kind: PodDecoration
metadata:
  name: logger
spec:
  selector:
    matchLabels: {app: web}
  template:
    containers:
      - name: logger
        injectPolicy: AfterPrimaryContainer
        image: busybox:1.36
        command: [sh, -c, "trap exit TERM; sleep inf & wait"]
