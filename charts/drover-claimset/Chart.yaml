apiVersion: v2
name: drover-claimset
description: Exclusive claims on warm pods
version: 0.2.0
appVersion: 0.2.0
# The suffix admits the versions of managed clusters, such as 1.30.4-eks-a737599.
kubeVersion: ">=1.30.0-0"
