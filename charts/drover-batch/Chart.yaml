apiVersion: v2
name: drover-batch
description: Lists of jobs, each with its own input, status, stop and restart
version: 0.1.0
appVersion: 0.1.0
