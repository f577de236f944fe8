# Restarts one container of one pod. Replace the pod's name with that of a pod of a CollaSet.
apiVersion: apps.kusionstack.io/v1alpha1
kind: OperationJob
metadata:
  name: restart-web
spec:
  action: Restart
  targets:
    - name: shop-x7k2p
      containers: [web]
