# Change the image and apply this again: the pods keep their names, UIDs and IPs.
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
