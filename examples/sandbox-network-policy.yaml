# For pods whose task executor does not check signatures, such as OpenSandbox's; their sandboxes have the
# condition ExecutorUnprotected. Drover's executor does not need this. These policies admit only the sandbox
# controller to port 5758, and leave every other port open. Apply them in each namespace with such pods.
#
# Adapt the controller's namespace (drover-system) and label (app.kubernetes.io/name: drover-sandbox)
# in both policies to your deployment. If they do not match, the controller is shut out too.
#
# Policies are allow-lists that add up: another one that admits port 5758 undoes these, and if the
# namespace already restricts ingress, drop each second rule, which would open the other ports.
# The network plugin must support endPort. Selectors cannot say "or", hence two policies.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: task-executor-of-sandbox-pods
spec:
  podSelector:
    matchExpressions:
      - {key: batch-sandbox.sandbox.opensandbox.io/name, operator: Exists}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: drover-system}
          podSelector:
            matchLabels: {app.kubernetes.io/name: drover-sandbox}
      ports:
        - {protocol: TCP, port: 5758}
    - ports:
        - {protocol: TCP, port: 1, endPort: 5757}
        - {protocol: TCP, port: 5759, endPort: 65535}
        - {protocol: UDP, port: 1, endPort: 65535}
        - {protocol: SCTP, port: 1, endPort: 65535}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: task-executor-of-pool-pods
spec:
  podSelector:
    matchExpressions:
      - {key: sandbox.opensandbox.io/pool-name, operator: Exists}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: drover-system}
          podSelector:
            matchLabels: {app.kubernetes.io/name: drover-sandbox}
      ports:
        - {protocol: TCP, port: 5758}
    - ports:
        - {protocol: TCP, port: 1, endPort: 5757}
        - {protocol: TCP, port: 5759, endPort: 65535}
        - {protocol: UDP, port: 1, endPort: 65535}
        - {protocol: SCTP, port: 1, endPort: 65535}
