# Each new template goes to one pod for 10 seconds, then to half of the pods until it is approved, and then to all.
# If the updated pods crash or make no progress, they go back in place.
apiVersion: apps.kusionstack.io/v1alpha1
kind: CollaSet
metadata:
  name: canary
spec:
  replicas: 4
  selector:
    matchLabels: {app: canary}
  updateStrategy:
    rollingUpdate:
      steps:
        - {update: 1, holdSeconds: 10}
        - {update: 50%, approval: true}
    onFailure: {action: Rollback, maxRestarts: 1}
  template:
    metadata:
      labels: {app: canary}
    spec:
      containers:
        - name: web
          image: busybox:1.36
          command: [sh, -c, "trap exit TERM; hostname >/tmp/index.html; httpd -f -p 8080 -h /tmp & wait"]
          readinessProbe: {httpGet: {port: 8080}, periodSeconds: 1}
---
apiVersion: v1
kind: Service
metadata:
  name: canary
spec:
  selector: {app: canary}
  ports:
    - port: 8080
