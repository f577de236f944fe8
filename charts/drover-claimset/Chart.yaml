apiVersion: v2
name: drover-claimset
description: Exclusive claims on warm pods
version: 0.1.0
appVersion: 0.1.0
