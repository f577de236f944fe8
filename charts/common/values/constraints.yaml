# By default, the schema gives each value the type of its default, and lets a map have only the keys of its default.
# The entries below add to those rules or override them.
image.repository: {minLength: 1}
image.pullPolicy: {enum: [Always, IfNotPresent, Never]}
watchNamespace: &namespace {pattern: "^([a-z0-9]([-a-z0-9]*[a-z0-9])?)?$"}
replicas: {type: [integer, "null"], minimum: 0}
log.level: {enum: [error, warn, info, debug, trace]}
log.format: {enum: [console, json]}
resources: &open {additionalProperties: true, properties: {}}
podSecurityContext: *open
dashboard.labels: *open
serviceMonitor.interval: &duration {pattern: "^([0-9]+(ms|s|m|h))+$"}
extraArgs: {items: {type: string}}
profilesNamespace: *namespace
executorKeyNamespace: *namespace
snapshots.jobNamespace: *namespace
snapshots.jobTimeout: *duration
defaults.maxUnavailable: {type: [integer, string], minimum: 1, pattern: "^[1-9][0-9]*%?$"}
defaults.operationDelay: *duration
defaults.claimUpdatePolicy: {enum: [Patch, Recreate]}
radix.platform: {enum: [standalone, radix]}
radix.scope: {enum: [all, without-radix-app]}
binder.migrationDelay: *duration
binder.drainMinDelay: *duration
binder.drainTimeout: *duration
image.digest: &digest {pattern: "^(sha256:[0-9a-f]{64})?$"}
snapshots.committerDigest: *digest
test.digest: *digest
podMonitor.interval: *duration
priorityClass.value: {minimum: 1, maximum: 1000000000}
networkPolicy.apiServerPorts: {minItems: 1, items: {type: integer, minimum: 1, maximum: 65535}}
commonLabels: {additionalProperties: {type: string}}
extraObjects: {items: {type: [object, string]}}
webhookHosts: {items: {type: string, pattern: "^[-A-Za-z0-9.:\\[\\]]+$"}}
