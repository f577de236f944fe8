# Lets the controller read Secrets. Needed for payloadSecretRef, and for the secrets of a Radix component.
allowSecrets: false

radix:
  # Grants the permissions that batches with a radixDeploymentJobRef need. For Secrets, set allowSecrets too.
  components: false
  # Either standalone or radix. With radix, jobs run only on Radix's job node pool, and batches cannot have a template.
  platform: standalone
  # Which batches to serve, either all or without-radix-app. The latter skips batches with the label radix-app,
  # which Radix's operator serves.
  scope: all
