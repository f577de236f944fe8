apiVersion: v2
name: drover-sandbox
description: Isolated pods from warm pools, with tasks and pauses
version: 0.1.0
appVersion: 0.1.0
