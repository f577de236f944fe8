# Two pods, db-0 and db-1, each with a PVC of its own. The PVCs outlive a scale-in and the set.
apiVersion: apps.kusionstack.io/v1alpha1
kind: CollaSet
metadata:
  name: db
spec:
  replicas: 2
  namingStrategy:
    podNamingSuffixPolicy: PersistentSequence
  selector:
    matchLabels: {app: db}
  template:
    metadata:
      labels: {app: db}
    spec:
      containers:
        - name: db
          image: busybox:1.36
          command: [sh, -c, "trap exit TERM; date >>/data/starts; sleep inf & wait"]
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
