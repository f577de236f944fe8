# Three jobs, each with its own input, two at a time.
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
      variables: {NUMBER: "7"}
    - name: second
      variables: {NUMBER: "8"}
    - name: third
      variables: {NUMBER: "9"}
