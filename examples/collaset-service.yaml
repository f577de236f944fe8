# A rollout that fails no request: one pod at a time leaves the Service, drains, and is updated in place.
apiVersion: apps.kusionstack.io/v1alpha1
kind: CollaSet
metadata:
  name: shop
spec:
  replicas: 3
  selector:
    matchLabels: {app: shop}
  updateStrategy:
    progressDeadlineSeconds: 120
  template:
    metadata:
      labels: {app: shop}
    spec:
      containers:
        - name: web
          image: busybox:1.36
          command: [sh, -c, "trap exit TERM; hostname >/tmp/index.html; httpd -f -p 8080 -h /tmp & wait"]
          readinessProbe: {httpGet: {port: 8080}, periodSeconds: 1}
          resources:
            requests: {memory: 32Mi}
            limits: {memory: 64Mi}
---
apiVersion: v1
kind: Service
metadata:
  name: shop
spec:
  selector: {app: shop}
  ports:
    - port: 8080
