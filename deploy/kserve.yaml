# Makes `weightlift pull` KServe's storage initializer. Set the image, and see docs/kubernetes.md.
apiVersion: serving.kserve.io/v1alpha1
kind: ClusterStorageContainer
metadata:
  name: weightlift
spec:
  supportedUriFormats:
    - prefix: s3://
    - prefix: gs://
    - prefix: hf://
    - prefix: oci://
  container:
    # KServe needs this name. It adds two arguments: the storageUri, and the folder to fill.
    name: storage-initializer
    image: YOUR_IMAGE
    command: [weightlift, pull]
    env:
      - name: WEIGHTLIFT_MEMORY_LIMIT
        value: 512MiB
    resources:
      requests:
        cpu: "1"
        memory: 1Gi
      limits:
        # Hashing and TLS take the time, so KServe's default of one core is slow.
        cpu: "4"
        memory: 1Gi
    securityContext:
      allowPrivilegeEscalation: false
      runAsNonRoot: true
      capabilities:
        drop: [ALL]
