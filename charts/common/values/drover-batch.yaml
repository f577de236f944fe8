# Lets the controller read Secrets, which payloadSecretRef and a component's secrets need.
allowSecrets: false

radix:
  # Lets the controller read what a batch with a radixDeploymentJobRef needs, except for Secrets.
  components: false
  # With radix, jobs need Radix's job node pool, and batches cannot have a template.
  platform: standalone
  # With without-radix-app, the controller leaves the batches of Radix's operator alone.
  scope: all
