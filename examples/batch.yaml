# Three jobs, each with its own input, two at a time. Each may run again if its pod is evicted.
apiVersion: radix.equinor.com/v1
kind: RadixBatch
metadata:
  name: squares
spec:
  maxParallel: 2
  template:
    spec:
      containers:
        - name: square
          image: busybox:1.37
          command: [sh, -c, 'echo "$NUMBER squared is $(expr "$NUMBER" \* "$NUMBER")"']
  jobs:
    - name: first
      safeToRestart: true
      variables: {NUMBER: "7"}
    - name: second
      safeToRestart: true
      variables: {NUMBER: "8"}
    - name: third
      safeToRestart: true
      variables: {NUMBER: "9"}
