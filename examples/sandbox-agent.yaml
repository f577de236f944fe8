# A sandbox for an agent: a web server with a workspace and an address, which costs little while it is idle.
# It needs a default StorageClass. The pod passes the restricted level of Pod Security.
apiVersion: sandbox.opensandbox.io/v1alpha1
kind: BatchSandbox
metadata:
  name: agent
spec:
  service:
    ports: [{port: 80, targetPort: 8080}]
  network:
    egress: Internet
    allowIngress:
      - from: [{podSelector: {matchLabels: {app: client}}}]
  volumeClaimTemplates:
    - metadata: {name: workspace}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 1Gi}}
  # A pause keeps the workspace, and no other files.
  pauseMode: Volumes
  idlePolicy:
    shrink: {afterSeconds: 60, requests: {cpu: 5m, memory: 16Mi}}
    pauseAfterSeconds: 900
  # onNodeDrain: Move needs the chart's value watchNodes.
  template:
    spec:
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: sandbox
          image: busybox:1.37
          command: [sh, -c, 'trap exit TERM; httpd -f -p 8080 -h /workspace & wait']
          volumeMounts: [{name: workspace, mountPath: /workspace}]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: 100m, memory: 64Mi, ephemeral-storage: 16Mi}
            limits: {cpu: 500m, memory: 128Mi, ephemeral-storage: 1Gi}
