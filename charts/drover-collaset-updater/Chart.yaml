apiVersion: v2
name: drover-collaset-updater
description: Sets of pods that are updated in place
version: 0.1.0
appVersion: 0.1.0
