apiVersion: v2
name: weightlift
description: Serves language models from zero behind the OpenAI API
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
