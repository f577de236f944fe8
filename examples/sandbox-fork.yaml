# A snapshot of the first pod of sandbox.yaml, a pool that keeps two copies of it warm, and a sandbox that takes one.
# The controller needs a registry for snapshots.
apiVersion: sandbox.opensandbox.io/v1alpha1
kind: SandboxSnapshot
metadata:
  name: prepared
spec:
  sandboxName: agents
  saveVolumes: true
---
apiVersion: sandbox.opensandbox.io/v1alpha1
kind: Pool
metadata:
  name: prepared
spec:
  snapshotRef: {name: prepared}
  capacitySpec: {bufferMin: 2, bufferMax: 2, poolMin: 0, poolMax: 10}
---
apiVersion: sandbox.opensandbox.io/v1alpha1
kind: BatchSandbox
metadata:
  name: attempt
spec:
  poolRef: prepared
