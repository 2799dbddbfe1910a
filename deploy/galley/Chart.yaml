apiVersion: v2
name: galley
description: An OpenAI-compatible gateway that serves open models the way their makers meant.
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.27.0-0"
