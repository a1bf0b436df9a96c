# clusterctl on KubeRay: `up` runs in the head's pod, and the workers in pods that Ray's autoscaler adds.
# It needs the KubeRay operator, a Valkey at valkey:6379, a storage class with ReadWriteMany, the image of
# deploy/Dockerfile where your nodes can pull it, and this secret:
#   kubectl create secret generic clusterctl \
#     --from-literal=api-key=... --from-literal=ray-token=... --from-literal=store-password=...
# Add admin-key to it for the console's view of the workers, and for commands from outside the head's pod.
#
# Ray gets its settings from that image. Another image must have the same variables and ray_bootstrap_config.yaml.
# This has never been applied to a Kubernetes cluster. docs/tested.md says how far it is checked.

apiVersion: v1
kind: ConfigMap
metadata:
  name: clusterctl
data:
  up.yaml: |
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    ray-address: 127.0.0.1:6379
    prefill-resource: worker=1
    decode-resource: worker=1
    placement-timeout: 9m  # for a new pod to be scheduled, and to pull the image
    start-timeout: 20m
    store: valkey://valkey:6379?size=4GiB
    host: 0.0.0.0
    metrics-port: 8001
    shutdown-delay: 10s
    ttft-slo: 2s
    tpot-slo: 100ms
    max-workers: 4
---
# All pods share the downloads, the packed weights and the compiled kernels, so a new pod need not make them again.
# Without ReadWriteMany, remove this claim, and give the volume `cache` an `emptyDir: {}` in its place.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: clusterctl-cache
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 50Gi}
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: clusterctl
spec:
  enableInTreeAutoscaling: true
  autoscalerOptions:
    env:
      - &auth-mode {name: RAY_AUTH_MODE, value: token}
      - &auth-token {name: RAY_AUTH_TOKEN, valueFrom: {secretKeyRef: {name: clusterctl, key: ray-token}}}
  headGroupSpec:
    headService:
      spec:
        publishNotReadyAddresses: true  # The workers must reach Ray before the head's pod can be ready.
    rayStartParams:
      num-cpus: "0"
      resources: '"{\"TPU\": 0}"'
    template:
      metadata:
        labels:
          app: clusterctl
        annotations:
          ray.io/overwrite-container-cmd: "true"
      spec:
        terminationGracePeriodSeconds: 60
        securityContext: &owns-cache {fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
        containers:
          - name: ray-head
            image: clusterctl:0.2.0
            env:
              - *auth-mode
              - *auth-token
              - &threads {name: OMP_NUM_THREADS, valueFrom: {resourceFieldRef: {resource: limits.cpu}}}
              - {name: CLUSTERCTL_API_KEY, valueFrom: {secretKeyRef: {name: clusterctl, key: api-key}}}
              - {name: CLUSTERCTL_ADMIN_KEY, valueFrom: {secretKeyRef: {name: clusterctl, key: admin-key, optional: true}}}
              - {name: CLUSTERCTL_STORE_PASSWORD, valueFrom: {secretKeyRef: {name: clusterctl, key: store-password}}}
            # `up` is the container's own process, so its logs are the pod's, and SIGTERM lets streams finish.
            command: [bash, -c]
            args:
              - |
                ulimit -n 65536
                eval "$KUBERAY_GEN_RAY_START_CMD" &
                until ray health-check --address 127.0.0.1:6379; do sleep 1; done
                exec clusterctl up --config /etc/clusterctl/up.yaml --follow-logs
            startupProbe:  # It allows for the placement-timeout and the start-timeout.
              httpGet: {path: /ready, port: 8000}
              periodSeconds: 5
              failureThreshold: 360
            readinessProbe:
              httpGet: {path: /ready, port: 8000}
              periodSeconds: 2
            livenessProbe:
              httpGet: {path: /live, port: 8000}
              timeoutSeconds: 5
              failureThreshold: 6
            resources:
              limits: {cpu: "2", memory: 4Gi}
            volumeMounts:
              - {name: config, mountPath: /etc/clusterctl}
              - &cache-mount {name: cache, mountPath: /cache}
        volumes:
          - {name: config, configMap: {name: clusterctl}}
          - &cache {name: cache, persistentVolumeClaim: {claimName: clusterctl-cache}}
  workerGroupSpecs:
    - groupName: workers
      replicas: 2
      minReplicas: 2
      maxReplicas: 4
      rayStartParams:
        resources: '"{\"worker\": 1, \"TPU\": 0}"'
      template:
        spec:
          securityContext: *owns-cache
          containers:
            - name: ray-worker
              image: clusterctl:0.2.0
              env: [*auth-mode, *auth-token, *threads]
              resources:
                limits: {cpu: "4", memory: 8Gi}
              volumeMounts: [*cache-mount]
          volumes: [*cache]
---
apiVersion: v1
kind: Service
metadata:
  name: clusterctl
spec:
  selector:
    app: clusterctl
  ports:
    - {name: http, port: 8000}
    - {name: grpc, port: 50051}
    - {name: metrics, port: 8001}
---
# Ray's servers listen on every address of a pod, and their traffic is not encrypted. This keeps other pods off them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: clusterctl
spec:
  podSelector: &own-pods
    matchLabels: {ray.io/cluster: clusterctl}  # KubeRay gives every pod this label.
  policyTypes: [Ingress, Egress]
  ingress:
    - from: [{podSelector: *own-pods}]
    - ports: [{port: 8000}, {port: 50051}]  # These ask for a key.
    - ports: [{port: 8001}]  # The metrics do not. Add the namespace of your Prometheus or gateway.
      from: [{podSelector: {}}]
  egress:  # Port 80 stays closed, and with it the clouds' metadata addresses.
    - to: [{podSelector: *own-pods}]
    - ports:
        - {port: 53, protocol: UDP}
        - {port: 53}
        - {port: 443}  # the model hub, and Kubernetes' API for Ray's autoscaler
        - {port: 6443}  # that API, behind its service
        - {port: 6379}  # Valkey. A collector of traces needs its port here too.
