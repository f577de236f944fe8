# Three jobs that Kueue admits one by one, as the quota of the LocalQueue `research` allows.
# Without Kueue, the label has no effect.
apiVersion: radix.equinor.com/v1
kind: RadixBatch
metadata:
  name: queued
spec:
  jobMetadata:
    labels: {kueue.x-k8s.io/queue-name: research}
  template:
    spec:
      containers:
        - name: work
          image: busybox:1.37
          command: [sh, -c, 'echo "$RADIX_JOB_NAME was admitted"']
          resources:
            requests: {cpu: 100m, memory: 16Mi}
  jobs:
    - name: first
    - name: second
    - name: third
