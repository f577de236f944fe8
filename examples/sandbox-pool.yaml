# A warm pool of four pods, and a sandbox that runs 20 tasks over it, each in a new pod.
# `kubectl drover results batchsandbox/evaluation` prints their output.
# The pods pass the restricted level of Pod Security.
apiVersion: sandbox.opensandbox.io/v1alpha1
kind: Pool
metadata:
  name: warm
spec:
  capacitySpec: {bufferMin: 2, bufferMax: 4, poolMin: 0, poolMax: 4}
  template:
    spec:
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      # The executor is static, so it can be copied into any image that has a shell.
      initContainers:
        - name: executor
          # After `cargo xtask images --push HOST/PATH`, put HOST/PATH/ in front.
          image: drover-task-executor:0.2.0
          command: [cp, /workspace/server, /opt/drover/executor]
          volumeMounts: [{name: executor, mountPath: /opt/drover}]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: 10m, memory: 16Mi, ephemeral-storage: 16Mi}
            limits: {cpu: 500m, memory: 128Mi, ephemeral-storage: 1Gi}
      containers:
        - name: sandbox
          image: busybox:1.37
          command: [/opt/drover/executor]
          workingDir: /tmp
          # Read-only, so that a task cannot replace the program that the container starts.
          volumeMounts: [{name: executor, mountPath: /opt/drover, readOnly: true}]
          readinessProbe:
            httpGet: {path: /health, port: 5758}
            periodSeconds: 2
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: 10m, memory: 16Mi, ephemeral-storage: 16Mi}
            limits: {cpu: 500m, memory: 128Mi, ephemeral-storage: 1Gi}
      volumes: [{name: executor, emptyDir: {}}]
---
apiVersion: sandbox.opensandbox.io/v1alpha1
kind: BatchSandbox
metadata:
  name: evaluation
spec:
  poolRef: warm
  replicas: 20
  maxParallel: 4
  taskResourcePolicyWhenCompleted: Release
  taskTemplate:
    spec:
      timeoutSeconds: 60
      process:
        # Each task has its index as its input. shardTaskPatches can give each its own command or variables.
        command: [sh, -c, 'echo "squaring $DROVER_INDEX"; echo $((DROVER_INDEX * DROVER_INDEX)) >"$DROVER_RESULT_FILE"']
