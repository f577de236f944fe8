# Two isolated pods. Their addresses appear in the annotation sandbox.opensandbox.io/endpoints.
# They pass the restricted level of Pod Security.
apiVersion: sandbox.opensandbox.io/v1alpha1
kind: BatchSandbox
metadata:
  name: agents
spec:
  replicas: 2
  # expireTime: "2030-01-01T00:00:00Z" would delete the sandbox at that time.
  template:
    spec:
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: sandbox
          image: busybox:1.37
          command: [sh, -c, 'echo "$(hostname) is up on $(uname -s)"; trap exit TERM; sleep inf & wait']
          workingDir: /tmp
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: 10m, memory: 16Mi, ephemeral-storage: 16Mi}
            limits: {cpu: 500m, memory: 128Mi, ephemeral-storage: 1Gi}
