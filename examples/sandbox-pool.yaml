# A warm pool, and a sandbox that takes three of its pods and runs a task in each.
apiVersion: sandbox.opensandbox.io/v1alpha1
kind: Pool
metadata:
  name: warm
spec:
  capacitySpec: {bufferMin: 2, bufferMax: 4, poolMin: 0, poolMax: 10}
  template:
    spec:
      # The executor is static, so it can be copied into any image that has a shell.
      initContainers:
        - name: executor
          image: drover-task-executor:dev
          command: [cp, /workspace/server, /opt/drover/executor]
          volumeMounts: [{name: executor, mountPath: /opt/drover}]
      containers:
        - name: sandbox
          image: busybox:1.37
          command: [/opt/drover/executor]
          volumeMounts: [{name: executor, mountPath: /opt/drover}]
          readinessProbe:
            httpGet: {path: /health, port: 5758}
            periodSeconds: 2
      volumes: [{name: executor, emptyDir: {}}]
---
apiVersion: sandbox.opensandbox.io/v1alpha1
kind: BatchSandbox
metadata:
  name: evaluation
spec:
  poolRef: warm
  replicas: 3
  taskTemplate:
    spec:
      timeoutSeconds: 60
      process:
        command: [sh, -c, 'echo $((N * N)) >/tmp/result']
  shardTaskPatches:
    - spec: {process: {env: [{name: "N", value: "1"}]}}
    - spec: {process: {env: [{name: "N", value: "2"}]}}
    - spec: {process: {env: [{name: "N", value: "3"}]}}
