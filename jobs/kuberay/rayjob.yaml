# One night's job, on a cluster of its own:
#   DATE=$(date +%F) IMAGE=registry.example.com/reprise BUCKET=s3://my-bucket envsubst < rayjob.yaml | kubectl apply -f -
# The secret `reprise` holds the environment: the bucket's keys, MLFLOW_TRACKING_URI and, for a gated model, HF_TOKEN.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: nightly-batch-${DATE}
spec:
  entrypoint: >-
    env REPRISE_DATE=${DATE} /opt/reprise/jobs/scheduled.sh /opt/reprise/jobs/nightly-batch.yaml
    executor.address=auto engine.device=cuda
    dataset.path=${BUCKET}/requests/${DATE}.jsonl output.dir=${BUCKET}/nightly-batch/${DATE}
  backoffLimit: 0 # scheduled.sh retries, as KubeRay cannot tell exit codes apart
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          containers:
            - name: head
              image: ${IMAGE}
              envFrom:
                - secretRef:
                    name: reprise
              resources:
                limits:
                  cpu: "2"
                  memory: 8Gi
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: ${IMAGE}
                envFrom:
                  - secretRef:
                      name: reprise
                resources:
                  limits:
                    cpu: "4"
                    memory: 32Gi
                    nvidia.com/gpu: "1"
