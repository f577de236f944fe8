# Lets the controller read Secrets, which payloadSecretRef and a component's secrets need.
allowSecrets: false

radix:
  # Lets it read what a batch with a radixDeploymentJobRef needs, but for Secrets.
  components: false
  platform: standalone
  scope: all
