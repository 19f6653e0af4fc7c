# The service on Kubernetes, with KubeRay's operator installed. See docs/clusters.md.
#   kubectl create secret generic prm --from-literal=api-key="$PRM_API_KEY"
#   kubectl apply -f deploy/kuberay.yaml
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: prm
spec:
  serveConfigV2: |
    http_options:
      host: 0.0.0.0
      port: 8000
    applications:
      - name: prm
        route_prefix: /
        import_path: prm_serve.app:deploy
        args:
          model: Qwen/Qwen2.5-Math-PRM-7B
          replicas: 1
          autoscale: {max_replicas: 4}
          gpus: 1 # for a 72B model, 4 here and in the workers' limits, with 200Gi of memory
  rayClusterConfig:
    rayVersion: "2.61.0" # the image's
    authOptions:
      mode: token # or any pod could run code through Ray's dashboard
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
        num-gpus: "0"
        disable-usage-stats: "true"
      template:
        spec:
          containers:
            - name: ray-head
              image: &image registry.example.com/prm:0.1.0 # yours, built from the Dockerfile
              env:
                - &key
                  name: PRM_API_KEY
                  valueFrom:
                    secretKeyRef: {name: prm, key: api-key}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0 # the replicas' requests for GPUs start these
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: *image
                env:
                  - *key
                resources:
                  requests: {cpu: "6", memory: 48Gi, nvidia.com/gpu: 1}
                  limits: {cpu: "6", memory: 48Gi, nvidia.com/gpu: 1}
