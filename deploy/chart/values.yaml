# Built from deploy/vllm.Dockerfile or deploy/cpu.Dockerfile, and pushed where the cluster can pull it.
image: weightlift:vllm
imagePullPolicy: ""
# Such as [{name: registry}]. Those of `global.imagePullSecrets` are added.
imagePullSecrets: []

## What is served

# weightlift.toml. Running pods follow a change to it, and restart only the models that changed.
config: |
  [models.chat]
  source = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
# A ConfigMap of your own with the key `weightlift.toml`, in place of `config`.
existingConfigMap: ""

# With a source here, each pod runs plain vLLM with weightlift's loader, and `config` is not used.
vllm:
  source: ""
  args: []

host: 0.0.0.0
port: 8000
# One JSON object for each line of the log.
jsonLogs: false

## Names and labels

# Objects are named after the release. With `nameOverride`, or in a subchart, they are named RELEASE-NAME.
nameOverride: ""
fullnameOverride: ""
namespaceOverride: ""
# For every object, and the pods.
commonLabels: {}
commonAnnotations: {}
deploymentAnnotations: {}
podLabels: {}
podAnnotations: {}

## Variables and identity

# Keys, such as WEIGHTLIFT_API_KEY, HF_TOKEN and AWS_ACCESS_KEY_ID, come from these Secrets.
secrets: []
# Each is `NAME: text`, which is taken as it is written, or `NAME: {valueFrom: ...}`.
env: {}
# A container's `envFrom`, such as [{configMapRef: {name: proxy}}]. It comes after `secrets`.
extraEnvFrom: []

serviceAccount:
  # If false, the pods use the existing account `name`, or else `default`.
  create: true
  name: ""
  annotations: {}
  # Whether the pods get a token for the Kubernetes API. The clouds' workload identities mount their own.
  automount: false
# The earlier name of `serviceAccount.annotations`, which still works.
serviceAccountAnnotations: {}

## Storage

# The volume of the node cache. One that outlives the pod, such as a hostPath, must be writable by the user 10001.
cache: {}
# A cache of weights and compiled code that all pods share, and that outlives them. Whoever can write there is trusted
# with code. Give one of the two.
sharedCache:
  # A bucket's prefix, such as s3://bucket/weightlift. The pods use their own credentials for it.
  url: ""
  # A volume that all nodes can mount, such as {persistentVolumeClaim: {claimName: shared}}, writable by the user 10001.
  volume: {}
sharedMemory: 8Gi
extraVolumes: []
extraVolumeMounts: []

## Pods

replicas: 1
# The GPUs of each pod, which its models share, and the resource that stands for one, such as nvidia.com/mig-3g.40gb.
gpus: 1
gpuResource: nvidia.com/gpu
resources: {}

nodeSelector: {}
tolerations: []
affinity: {}
# One with no `labelSelector` counts this release's pods of one revision.
topologySpreadConstraints: []
runtimeClassName: ""
priorityClassName: ""

# One with no `securityContext` gets that of the main container.
initContainers: []
extraContainers: []
# Further fields of the pod's spec, such as `schedulerName`, `dnsConfig` or `hostAliases`.
extraPodSpec: {}

# These two are merged over the chart's own, which meet the Pod Security level `restricted`. A null removes a field.
# The pod's: runAsNonRoot, 10001 as runAsUser, runAsGroup and fsGroup, and the runtime's default seccompProfile.
podSecurityContext: {}
# The container's: readOnlyRootFilesystem, no allowPrivilegeEscalation, and all capabilities dropped.
securityContext: {}

# These are merged likewise. The manager has 60 s to start, and plain vLLM 30 minutes, with one probe each second.
startupProbe: {}
livenessProbe: {}
readinessProbe: {}

## Upgrades and shutdowns

# By default a new pod must be ready before an old one stops, which needs room for one more pod. With GPUs and two or
# more fixed `replicas`, one old pod may stop first, so that an upgrade needs no spare GPU.
strategy: {}
minReadySeconds: 0
# When an upgrade counts as failed. It allows for pulling the image, and for plain vLLM's start.
progressDeadlineSeconds: 2400

# How long a pod that is to stop still takes requests, while the Service and load balancers learn of that.
shutdownDelaySeconds: 5
# Must cover that delay, the requests under way, and 10 s for the engines to exit. The manager gives requests 25 s, or
# the config's `drain_timeout` if it has one. Plain vLLM is told to give them all that is left.
terminationGracePeriodSeconds: 40

podDisruptionBudget:
  enabled: false
  # One of the two, as a number or a percentage. With neither, `maxUnavailable` is 1.
  minAvailable: ""
  maxUnavailable: ""
  # A pod that is not ready does not hold up the drain of its node.
  unhealthyPodEvictionPolicy: AlwaysAllow

## Traffic

service:
  type: ClusterIP
  port: 80
  annotations: {}
  labels: {}
  # Also: nodePort, clusterIP, externalTrafficPolicy, internalTrafficPolicy, ipFamilyPolicy, loadBalancerClass,
  # loadBalancerSourceRanges, sessionAffinity and trafficDistribution.

ingress:
  enabled: false
  className: ""
  annotations: {}
  labels: {}
  # Such as [{host: llm.example.com, paths: [{path: /, pathType: Prefix}]}]. With no `paths` only /v1 is routed, since
  # /metrics and several of plain vLLM's routes ask for no key.
  hosts: []
  # Such as [{secretName: llm-tls, hosts: [llm.example.com]}].
  tls: []

# For the Prometheus operator. It replaces the pods' `prometheus.io` annotations, so that no pod is counted twice.
serviceMonitor:
  enabled: false
  # Those by which your Prometheus selects monitors, such as {release: kube-prometheus-stack}.
  labels: {}
  annotations: {}
  # The release's by default.
  namespace: ""
  # Also: interval, scrapeTimeout, honorLabels, relabelings, metricRelabelings, scheme, tlsConfig and authorization.

## Scaling

autoscaling:
  # `keda`, `hpa`, `keda-http`, or empty for a fixed number of pods.
  kind: ""
  # 0 needs `keda-http`.
  minReplicas: 1
  maxReplicas: 4
  # Queued plus running requests for each pod.
  target: 16
  # The `behavior` of the HorizontalPodAutoscaler, which KEDA makes too.
  behavior: {}
  # Where `keda` finds the pods' metrics.
  prometheus: ""
  # For `keda-http`: KEDA's HTTP add-on, 0.14 or later.
  http:
    # The seconds with no request after which the last pod stops.
    cooldownPeriod: 300
    # How long the interceptor waits for a ready pod, and then for its reply to begin. `request` limits the whole.
    timeouts:
      readiness: 30m
      responseHeader: 30m
    # Further hosts under which requests reach the interceptor, such as those of a Gateway.
    hosts: []
    # Puts the Ingress in the add-on's namespace, for controllers that do not follow an ExternalName Service.
    directIngress: false
    # Where the add-on is installed.
    namespace: keda
    interceptorService: keda-add-ons-http-interceptor-proxy
    interceptorPort: 8080
    scalerService: keda-add-ons-http-external-scaler
    scalerPort: 9090
clusterDomain: cluster.local

# Further objects, such as a NetworkPolicy or an HTTPRoute. Each is a template, written as an object or as text.
extraObjects: []
