# Two isolated pods. Their addresses appear in the annotation sandbox.opensandbox.io/endpoints.
apiVersion: sandbox.opensandbox.io/v1alpha1
kind: BatchSandbox
metadata:
  name: agents
spec:
  replicas: 2
  # expireTime: "2030-01-01T00:00:00Z" would delete the sandbox at that time.
  template:
    spec:
      containers:
        - name: sandbox
          image: busybox:1.37
          command: [sh, -c, 'echo "$(hostname) is up on $(uname -s)"; trap exit TERM; sleep inf & wait']
