# Six jobs, one for each combination of two variables, and a second stage that starts once all have succeeded.
# `kubectl drover results radixbatch/areas` prints what each job has written to its termination log.
apiVersion: radix.equinor.com/v1
kind: RadixBatch
metadata:
  name: areas
spec:
  array:
    matrix:
      - {name: WIDTH, values: ["2", "3"]}
      - {name: HEIGHT, values: ["10", "20", "30"]}
  maxParallel: 3
  trial: {jobs: 1}
  retry: {limit: 2}
  maxFailed: 50%
  onOutOfMemory: {max: 256Mi}
  template:
    spec:
      containers:
        - name: area
          image: busybox:1.37
          command: [sh, -c, 'expr "$WIDTH" \* "$HEIGHT" > /dev/termination-log']
          resources:
            limits: {memory: 32Mi}
---
apiVersion: radix.equinor.com/v1
kind: RadixBatch
metadata:
  name: report
spec:
  after: [{batch: areas}]
  template:
    spec:
      containers:
        - name: step
          image: busybox:1.37
  jobs:
    - {name: write, command: [echo, written]}
    - {name: send, command: [echo, sent], after: [{job: write}]}
