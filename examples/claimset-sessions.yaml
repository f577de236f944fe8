# A pool with two spare pods. It starts more as soon as claims wait, up to 50 in all.
apiVersion: core.matrixorigin.io/v1alpha1
kind: CNPool
metadata:
  name: sessions
spec:
  strategy:
    scaleStrategy:
      maxIdle: 2
      maxPods: 50
  podTemplate:
    spec:
      containers:
        - name: server
          image: busybox:1.36
          command: [sh, -c, "hostname > /tmp/index.html; trap exit TERM; httpd -f -p 8080 -h /tmp & wait"]
          readinessProbe:
            tcpSocket: {port: 8080}
            periodSeconds: 1
---
# One session, at the address alice.<namespace>.svc. It ends when its client has not renewed the Lease
# cnclaim-alice for five minutes.
apiVersion: core.matrixorigin.io/v1alpha1
kind: CNClaim
metadata:
  name: alice
spec:
  poolName: sessions
  leaseDurationSeconds: 300
  service:
    ports: [{port: 80, targetPort: 8080}]
