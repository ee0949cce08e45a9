# Built from deploy/vllm.Dockerfile or deploy/cpu.Dockerfile, and pushed where the cluster can pull it.
image: weightlift:vllm
imagePullSecrets: []

# weightlift.toml. Running pods follow a change to it, and restart only the models that changed.
config: |
  [models.chat]
  source = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"

# With a source here, each pod runs plain vLLM with weightlift's loader, and `config` is not used.
vllm:
  source: ""
  args: []

replicas: 1
# The NVIDIA GPUs of each pod, which its models share.
gpus: 1
resources: {}

host: 0.0.0.0
port: 8000
service:
  type: ClusterIP
  port: 80

# One JSON object for each line of the log.
jsonLogs: false
# Must be longer than the config's `drain_timeout`, by the 5 s in which the pod leaves its service.
terminationGracePeriodSeconds: 40

# Keys, such as WEIGHTLIFT_API_KEY, HF_TOKEN and AWS_ACCESS_KEY_ID, come from these Secrets.
secrets: []
env: {}
serviceAccountAnnotations: {}

# The volume of the node cache. One that outlives the pod, such as a hostPath, must be writable by the user 10001.
cache: {}
sharedMemory: 8Gi

autoscaling:
  # `keda`, `hpa`, or empty for a fixed number of pods.
  kind: ""
  minReplicas: 1
  maxReplicas: 4
  # Queued plus running requests for each pod.
  target: 16
  # Where KEDA finds the pods' metrics.
  prometheus: ""

nodeSelector: {}
tolerations: []
affinity: {}
