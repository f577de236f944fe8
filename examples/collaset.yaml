# Change the image and apply this again: one pod at a time is updated, and keeps its name, UID and IP.
apiVersion: apps.kusionstack.io/v1alpha1
kind: CollaSet
metadata:
  name: web
spec:
  replicas: 2
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web}
    spec:
      containers:
        - name: web
          image: busybox:1.36
          command: [sh, -c, "trap exit TERM; sleep inf & wait"]
